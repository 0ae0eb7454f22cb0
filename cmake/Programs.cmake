# How our own examples, benchmarks and tests are compiled. None of it reaches a project that uses the library.

set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CUDA_EXTENSIONS OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

add_library(laminate_program INTERFACE)
target_compile_options(laminate_program INTERFACE
  $<$<COMPILE_LANGUAGE:CXX>:-Wall -Wextra -Wpedantic>
  $<$<COMPILE_LANGUAGE:CUDA>:-Werror=cross-execution-space-call -Xcompiler=-Wall,-Wextra>
  # In nvcc's host code, g++ 13 mistakes an optional's contents for uninitialised values.
  $<$<AND:$<COMPILE_LANGUAGE:CUDA>,$<CXX_COMPILER_ID:GNU>>:-Xcompiler=-Wno-maybe-uninitialized>
  # g++ 12 mistakes the placeholders in its own AVX-512 intrinsics for uninitialised values.
  $<$<AND:$<COMPILE_LANG_AND_ID:CXX,GNU>,$<VERSION_LESS:$<CXX_COMPILER_VERSION>,13>>:-Wno-uninitialized -Wno-maybe-uninitialized>)
if(LAMINATE_CPU_ARCH)
  target_compile_options(laminate_program INTERFACE $<$<COMPILE_LANGUAGE:CXX>:-march=${LAMINATE_CPU_ARCH}>)
endif()
if(LAMINATE_WARNINGS_AS_ERRORS)
  target_compile_options(laminate_program INTERFACE
    $<$<COMPILE_LANGUAGE:CXX>:-Werror> $<$<COMPILE_LANGUAGE:CUDA>:-Werror=all-warnings>)
endif()

# Sets `result` to .cu files that include the given sources, so that nvcc compiles those too: one for each, or in a
# unity build one for all, which CMake does for CUDA only from 3.31 on.
function(laminate_as_cuda result)
  set(wrappers)
  foreach(source IN LISTS ARGN)
    if(NOT CMAKE_UNITY_BUILD OR NOT wrappers)
      cmake_path(GET source STEM stem)
      set(wrapper ${CMAKE_CURRENT_BINARY_DIR}/${stem}.cu)
      list(APPEND wrappers ${wrapper})
    endif()
    string(APPEND text_of_${stem} "#include \"${CMAKE_CURRENT_SOURCE_DIR}/${source}\"\n")
  endforeach()
  foreach(wrapper IN LISTS wrappers)
    cmake_path(GET wrapper STEM stem)
    file(CONFIGURE OUTPUT ${wrapper} CONTENT "${text_of_${stem}}")
  endforeach()
  set_source_files_properties(${wrappers} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
  set(${result} ${wrappers} PARENT_SCOPE)
endfunction()

# Where there is CUDA, adds a list of sources for nvcc to a program, and defines LAMINATE_WITH_CUDA in its others. Further
# arguments are their libraries. A unity build compiles all programs' parts as one, since most of their
# kernels are the same.
function(laminate_add_cuda_part program sources)
  if(NOT LAMINATE_HAS_CUDA)
    return()
  endif()
  if(CMAKE_UNITY_BUILD)
    set(part programs_on_gpu)
    if(NOT TARGET ${part})
      file(GENERATE OUTPUT ${PROJECT_BINARY_DIR}/${part}.cu
           CONTENT "#include \"$<JOIN:$<REMOVE_DUPLICATES:$<TARGET_PROPERTY:${part},PARTS>>,\"\n#include \">\"\n")
      add_library(${part} STATIC ${PROJECT_BINARY_DIR}/${part}.cu)
    endif()
    foreach(source IN LISTS sources)
      cmake_path(ABSOLUTE_PATH source)
      set_property(TARGET ${part} APPEND PROPERTY PARTS ${source})
    endforeach()
  else()
    set(part ${program}_on_gpu)
    add_library(${part} OBJECT ${sources})
  endif()
  target_link_libraries(${part} PRIVATE laminate_program laminate::cuda ${ARGN})
  target_link_libraries(${program} PRIVATE ${part})
  target_compile_definitions(${program} PRIVATE LAMINATE_WITH_CUDA)
endfunction()
