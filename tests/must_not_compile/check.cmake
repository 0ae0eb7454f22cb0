# Passes if SOURCE fails to compile, and the first ten lines of errors match its "// expect: " comment. The chain of
# includes does not count.

file(STRINGS ${SOURCE} expectation REGEX "^// expect: ")
string(REPLACE "// expect: " "" expectation "${expectation}")
execute_process(COMMAND ${COMPILER} -std=c++20 -fsyntax-only -I${INCLUDE} -I${EIGEN} ${SOURCE}
                RESULT_VARIABLE failed ERROR_VARIABLE errors)
string(REGEX REPLACE "(In file included| +) from [^\n]*\n" "" errors "${errors}")
string(REPEAT "[^\n]*\n?" 10 ten_lines)
string(REGEX MATCH "^${ten_lines}" head "${errors}")
if(NOT failed OR NOT expectation OR NOT head MATCHES "${expectation}")
  message(FATAL_ERROR "expected an error that matches '${expectation}' within ten lines, but got:\n${errors}")
endif()
