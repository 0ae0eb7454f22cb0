laminate_require(benchmark)
laminate_require(CLI11)

# The baselines read models.json, and our programs include it as a string.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS common/models.json)
file(READ common/models.json models)
file(CONFIGURE OUTPUT models.json.inc CONTENT "R\"(${models})\"\n")
include_directories(${CMAKE_CURRENT_BINARY_DIR})

# A scenario's folder has main.cpp, and on_gpu.cu with its GPU cases. Further sources follow its name.
function(add_scenario name)
  add_executable(${name} ${name}/main.cpp ${ARGN})
  target_link_libraries(${name} PRIVATE laminate_program laminate::compiled benchmark::benchmark CLI11::CLI11)
  laminate_add_cuda_part(${name} common/gpu.cu)
  laminate_add_cuda_part(${name} ${name}/on_gpu.cu benchmark::benchmark $<TARGET_NAME_IF_EXISTS:laminate::cudnn>)
endfunction()

add_scenario(linear_stack)
add_scenario(decoder decoder/on_cpu.cpp)
add_scenario(generate)
add_scenario(attention)
add_scenario(capture)
add_scenario(mixers mixers/on_cpu.cpp)
add_scenario(paged_experts)

# With libstdc++ 12, nvcc's time grows with the square of a unit's size, so these nets are units of their own.
block()
  set(LAMINATE_JOIN_UNITS OFF)
  add_scenario(networks)
  add_scenario(small_nets)
endblock()

laminate_compile_quickly(decoder/main.cpp mixers/main.cpp)

if(LAMINATE_BUILD_TESTS)
  find_package(Python3 3.10 COMPONENTS Interpreter)
  if(NOT Python3_FOUND)
    message(STATUS "Laminate: leaving out the benchmarks' tests, which need Python 3.10")
    return()
  endif()
  foreach(suite IN ITEMS LinearStack Decoder Generate Comparison Attention Capture Mixers PagedExperts Table)
    add_test(NAME Benchmarks.${suite} COMMAND Python3::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/smoke_test.py ${suite})
    set_tests_properties(Benchmarks.${suite} PROPERTIES
                         ENVIRONMENT "LAMINATE_BENCHMARKS=$<TARGET_FILE_DIR:decoder>;OMP_WAIT_POLICY=passive")
  endforeach()
endif()
