laminate_require(benchmark)
laminate_require(CLI11)

# A scenario has NAME.cpp, with main and its CPU cases, and NAME.cu, with its GPU cases. Further sources follow
# its name.
function(add_scenario name)
  add_executable(${name} ${name}.cpp ${ARGN})
  target_link_libraries(${name} PRIVATE laminate_program laminate::cpu benchmark::benchmark)
  laminate_add_cuda_part(${name} "${name}.cu;gpu.cu" benchmark::benchmark $<TARGET_NAME_IF_EXISTS:laminate::cudnn>)
endfunction()

add_scenario(linear_stack)
add_scenario(decoder decoder_cpu.cpp)
target_link_libraries(decoder PRIVATE CLI11::CLI11)
add_scenario(attention)
add_scenario(capture)
add_scenario(mixers mixers_cpu.cpp)
target_link_libraries(mixers PRIVATE CLI11::CLI11)
add_scenario(paged_experts)
target_link_libraries(paged_experts PRIVATE CLI11::CLI11)

if(LAMINATE_BUILD_TESTS)
  find_package(Python3 3.10 COMPONENTS Interpreter)
  if(NOT Python3_FOUND)
    message(STATUS "Laminate: leaving out the benchmarks' tests, which need Python 3.10")
    return()
  endif()
  foreach(suite IN ITEMS LinearStack Decoder Comparison Attention Capture Mixers PagedExperts Table)
    add_test(NAME Benchmarks.${suite} COMMAND Python3::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/smoke_test.py ${suite})
    set_tests_properties(Benchmarks.${suite} PROPERTIES
                         ENVIRONMENT "LAMINATE_BENCHMARKS=$<TARGET_FILE_DIR:decoder>;OMP_WAIT_POLICY=passive")
  endforeach()
endif()
