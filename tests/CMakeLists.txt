laminate_require(GTest)
include(GoogleTest)

# Tests are many and small, so they are worth more compiled quickly than run quickly.
string(REPLACE "-O3" "-O1" CMAKE_CXX_FLAGS_RELEASE "${CMAKE_CXX_FLAGS_RELEASE}")
string(REPLACE "-O3" "-O0" CMAKE_CUDA_FLAGS_RELEASE "${CMAKE_CUDA_FLAGS_RELEASE}")

add_library(test_support STATIC support/reference.cpp support/layer_cases.cpp support/attention_cases.cpp
                                support/mixer_cases.cpp)
target_include_directories(test_support PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_compile_definitions(test_support PUBLIC LAMINATE_TEST_DATA="${CMAKE_CURRENT_SOURCE_DIR}/data")
target_link_libraries(test_support PUBLIC laminate_program laminate_headers GTest::gtest_main PRIVATE laminate::cpu)

function(add_test_program name back_end)
  add_executable(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE test_support ${back_end})
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES PROPERTIES ENVIRONMENT OMP_WAIT_POLICY=passive)
endfunction()

# Each of these is compiled twice, and runs on the CPU and on both GPU paths.
set(on_every_back_end reference_test.cpp trainer_test.cpp positions_test.cpp io_test.cpp capture_test.cpp
                      long_stack_test.cpp mixers_test.cpp experts_test.cpp routing_test.cpp planner_test.cpp)

add_test_program(cpu_tests laminate::cpu ${on_every_back_end} arena_test.cpp layers_test.cpp loop_test.cpp
                 decoder_test.cpp)

add_test_program(sanitized_tests laminate::cpu readers_test.cpp)
target_compile_options(sanitized_tests PRIVATE -O0 -fsanitize=address,undefined -fno-sanitize-recover=all)
target_link_options(sanitized_tests PRIVATE -fsanitize=address,undefined)

if(LAMINATE_HAS_CUDA)
  laminate_as_cuda(wrappers ${on_every_back_end})
  laminate_as_cuda(gpu_only cuda_layers_test.cu cuda_product_test.cu cuda_host_test.cu cuda_attention_test.cu
                   cuda_large_test.cu cuda_capture_test.cu)
  add_test_program(cuda_tests laminate::cuda ${wrappers} ${gpu_only})
  target_link_libraries(cuda_tests PRIVATE $<TARGET_NAME_IF_EXISTS:laminate::cudnn>)

  # For live/wide_gradients.py, so it is built only when asked for.
  add_executable(write_gradients EXCLUDE_FROM_ALL live/write_gradients.cu)
  target_link_libraries(write_gradients PRIVATE laminate_program laminate::cuda)
endif()

add_test(NAME Headers.IncludeOnlyLowerLevels
         COMMAND ${CMAKE_COMMAND} -DROOT=${PROJECT_SOURCE_DIR}/include/laminate -P ${CMAKE_CURRENT_SOURCE_DIR}/levels.cmake)

add_test(NAME Docs.SnippetsComeFromCompiledCode
         COMMAND ${CMAKE_COMMAND} -DROOT=${PROJECT_SOURCE_DIR} -P ${CMAKE_CURRENT_SOURCE_DIR}/snippets.cmake)

file(GLOB wrong_programs CONFIGURE_DEPENDS must_not_compile/*.cpp)
foreach(source IN LISTS wrong_programs)
  cmake_path(GET source STEM stem)
  add_test(NAME MustNotCompile.${stem}
           COMMAND ${CMAKE_COMMAND} -DCOMPILER=${CMAKE_CXX_COMPILER} -DINCLUDE=${PROJECT_SOURCE_DIR}/include -DSOURCE=${source}
                   -P ${CMAKE_CURRENT_SOURCE_DIR}/must_not_compile/check.cmake)
endforeach()

if(TARGET laminate)
  add_subdirectory(cli)
endif()
