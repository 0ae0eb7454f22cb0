# Builds each lesson for the CPU as NAME, and by nvcc for the GPU as NAME_cuda, and makes it a test.

# Writes `file`, which has each lesson in a namespace of its own, and its main as run_NAME.
function(laminate_join_lessons file)
  foreach(source IN LISTS ARGN)
    cmake_path(GET source STEM name)
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${source})
    file(STRINGS ${source} own REGEX "^#(include|if|else|endif)")
    list(TRANSFORM own REPLACE "^#include \"" "#include \"${CMAKE_CURRENT_SOURCE_DIR}/")
    list(JOIN own "\n" own)
    string(APPEND headers "${own}\n")
    string(APPEND bodies "namespace lesson_${name} {\n#include \"${CMAKE_CURRENT_SOURCE_DIR}/${source}\"\n}
int run_${name}(int argc, char** argv) { return call_main(lesson_${name}::main, argc, argv); }\n")
  endforeach()
  file(CONFIGURE OUTPUT ${file} CONTENT "${headers}
inline int call_main(int (*main)(), int, char**) { return main(); }
inline int call_main(int (*main)(int, char**), int argc, char** argv) { return main(argc, argv); }
${bodies}")
endfunction()

# Adds a program that only calls run_NAME.
function(laminate_add_joined_lesson program name)
  file(CONFIGURE OUTPUT ${program}_main.cpp CONTENT "int run_${name}(int, char**);
int main(int argc, char** argv) { return run_${name}(argc, argv); }\n")
  add_executable(${program} ${CMAKE_CURRENT_BINARY_DIR}/${program}_main.cpp)
endfunction()

function(laminate_add_lessons)
  set(joined ${CMAKE_CURRENT_BINARY_DIR}/lessons.cpp)
  laminate_join_lessons(${joined} ${ARGN})
  if(LAMINATE_JOIN_UNITS)
    add_library(lessons STATIC ${joined})
    target_link_libraries(lessons PRIVATE laminate_program laminate::compiled)
  endif()
  foreach(source IN LISTS ARGN)
    cmake_path(GET source STEM name)
    if(LAMINATE_JOIN_UNITS)
      laminate_add_joined_lesson(${name} ${name})
      target_link_libraries(${name} PRIVATE lessons)
    else()
      add_executable(${name} ${source})
      target_link_libraries(${name} PRIVATE laminate_program laminate::compiled)
    endif()
    add_test(NAME Lessons.${name} COMMAND ${name})
    set_tests_properties(Lessons.${name} PROPERTIES ENVIRONMENT OMP_WAIT_POLICY=passive)

    if(NOT LAMINATE_HAS_CUDA)
      continue()
    elseif(LAMINATE_JOIN_UNITS)
      laminate_add_joined_lesson(${name}_cuda ${name})
      laminate_add_cuda_part(${name}_cuda ${joined})
    else()
      laminate_join(${name}.cu ${source})
      add_executable(${name}_cuda ${name}.cu)
      target_link_libraries(${name}_cuda PRIVATE laminate_program laminate::compiled_cuda)
    endif()
    add_test(NAME Lessons.${name}_cuda COMMAND ${name}_cuda)
    set_tests_properties(Lessons.${name}_cuda PROPERTIES SKIP_REGULAR_EXPRESSION "no usable GPU")
  endforeach()
endfunction()
