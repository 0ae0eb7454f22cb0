# Passes if SOURCE fails to compile, and the first ten lines of errors match its "// expect: " comment.

file(STRINGS ${SOURCE} expectation REGEX "^// expect: ")
string(REPLACE "// expect: " "" expectation "${expectation}")
execute_process(COMMAND ${COMPILER} -std=c++20 -fsyntax-only -I${INCLUDE} ${SOURCE} RESULT_VARIABLE failed ERROR_VARIABLE errors)
string(REPEAT "[^\n]*\n?" 10 ten_lines)
string(REGEX MATCH "^${ten_lines}" head "${errors}")
if(NOT failed OR NOT expectation OR NOT head MATCHES "${expectation}")
  message(FATAL_ERROR "expected an error that matches '${expectation}' within ten lines, but got:\n${errors}")
endif()
