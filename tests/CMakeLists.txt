laminate_require(GTest)
include(GoogleTest)

# Tests are many and small, so they are worth more compiled quickly than run quickly.
string(REGEX REPLACE "-O[1-3]" "-Og" CMAKE_CXX_FLAGS_RELEASE "${CMAKE_CXX_FLAGS_RELEASE}")
string(REPLACE "-O3" "-O0" CMAKE_CUDA_FLAGS_RELEASE "${CMAKE_CUDA_FLAGS_RELEASE}")

laminate_join(support.cpp support/reference.cpp support/layer_cases.cpp support/attention_cases.cpp
              support/mixer_cases.cpp)
add_library(test_support STATIC support.cpp)
target_include_directories(test_support PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_compile_definitions(test_support PUBLIC LAMINATE_TEST_DATA="${CMAKE_CURRENT_SOURCE_DIR}/data")
target_link_libraries(test_support PUBLIC laminate_program laminate_headers GTest::gtest_main PRIVATE laminate::compiled)

function(add_test_program name back_end)
  add_executable(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE test_support ${back_end})
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES PROPERTIES ENVIRONMENT OMP_WAIT_POLICY=passive)
endfunction()

# These are compiled twice, for the CPU and for the GPU. The tests of a list expand the same templates, so it is one unit.
set(of_steps train/reference_test.cpp train/trainer_test.cpp train/gradients_test.cpp io/io_test.cpp)
set(of_plans train/capture_test.cpp train/planner_test.cpp train/sums_test.cpp train/lag_test.cpp)
set(of_precisions train/eight_bit_test.cpp train/fp8_test.cpp layers/long_stack_test.cpp)
set(of_networks train/networks_test.cpp train/optimizers_test.cpp train/model_test.cpp layers/dropout_test.cpp)
set(of_decoders layers/head_test.cpp layers/positions_test.cpp layers/recurrent_test.cpp models/flash_decoder_test.cpp
                models/generate_test.cpp)
set(of_adapters train/adapters_test.cpp)
set(of_fields layers/encodings_test.cpp train/tables_test.cpp layers/delta_test.cpp)
set(of_experts layers/routing_test.cpp paging/experts_test.cpp)

laminate_join(training.cpp ${of_steps} ${of_plans} ${of_precisions} ${of_networks} train/ranks_test.cpp
              train/real_time_test.cpp memory/arena_test.cpp memory/host_test.cpp)
laminate_join(layers.cpp ${of_decoders} ${of_experts} ${of_adapters} ${of_fields} layers/layers_test.cpp layers/loop_test.cpp
              layers/any_layer_test.cpp models/decoder_test.cpp)
add_test_program(cpu_tests laminate::compiled training.cpp layers.cpp)

# Its own copy of the readers is built with the sanitizers, and takes the place of the library's.
add_test_program(sanitized_tests laminate::compiled io/readers_test.cpp ${PROJECT_SOURCE_DIR}/src/io.cpp)
target_compile_options(sanitized_tests PRIVATE -O0 -fsanitize=address,undefined -fno-sanitize-recover=all)
target_link_options(sanitized_tests PRIVATE -fsanitize=address,undefined)

if(LAMINATE_HAS_CUDA)
  # With libstdc++ 12, nvcc's time grows with the square of a unit's size, so its units are smaller.
  laminate_join(layers.cu cuda/layers_test.cu)
  laminate_join(kernels.cu cuda/gemm_test.cu cuda/update_test.cu cuda/attention_test.cu)
  laminate_join(runtime.cu cuda/host_test.cu cuda/capture_test.cu cuda/nccl_test.cu cuda/large_test.cu)
  add_test_program(cuda_tests laminate::compiled_cuda layers.cu kernels.cu runtime.cu)
  option(LAMINATE_SHARED_TESTS_ON_GPU "Compile the tests that both back ends share for the GPU too" ON)
  if(LAMINATE_SHARED_TESTS_ON_GPU)
    target_sources(cuda_tests PRIVATE cuda/megakernel_test.cu support/small_nets.cpp)
    foreach(unit IN ITEMS steps plans precisions networks decoders adapters fields experts)
      laminate_join(${unit}.cu ${of_${unit}})
      target_sources(cuda_tests PRIVATE ${unit}.cu)
    endforeach()
  endif()
  target_link_libraries(cuda_tests PRIVATE $<TARGET_NAME_IF_EXISTS:laminate::cudnn>
                                           $<TARGET_NAME_IF_EXISTS:laminate::nccl>)

  # For live/wide_gradients.py, so it is built only when asked for.
  add_executable(write_gradients EXCLUDE_FROM_ALL live/write_gradients.cu)
  target_link_libraries(write_gradients PRIVATE laminate_program laminate::compiled_cuda)
endif()

# For live/pretrained.py, so it is built only when asked for.
add_executable(fine_tune EXCLUDE_FROM_ALL live/fine_tune.cpp)
target_link_libraries(fine_tune PRIVATE laminate_program laminate::compiled)
target_compile_options(fine_tune PRIVATE -O2)

# As a user would have built it: from the headers alone.
add_executable(compatibility compatibility/program.cpp)
target_link_libraries(compatibility PRIVATE laminate_program laminate::cpu $<TARGET_NAME_IF_EXISTS:laminate::mpi>)
target_compile_options(compatibility PRIVATE -O0)
add_test(NAME Compatibility.TheFirstReleasesProgramAndFiles
         COMMAND compatibility check ${CMAKE_CURRENT_SOURCE_DIR}/compatibility/stored)

add_test(NAME Headers.IncludeOnlyLowerLevels
         COMMAND ${CMAKE_COMMAND} -DROOT=${PROJECT_SOURCE_DIR}/include/laminate -P ${CMAKE_CURRENT_SOURCE_DIR}/levels.cmake)

add_test(NAME Docs.SnippetsComeFromCompiledCode
         COMMAND ${CMAKE_COMMAND} -DROOT=${PROJECT_SOURCE_DIR} -P ${CMAKE_CURRENT_SOURCE_DIR}/snippets.cmake)

file(GLOB wrong_programs CONFIGURE_DEPENDS must_not_compile/*.cpp)
foreach(source IN LISTS wrong_programs)
  cmake_path(GET source STEM stem)
  add_test(NAME MustNotCompile.${stem}
           COMMAND ${CMAKE_COMMAND} -DCOMPILER=${CMAKE_CXX_COMPILER} -DINCLUDE=${PROJECT_SOURCE_DIR}/include -DSOURCE=${source}
                   "-DEIGEN=$<TARGET_PROPERTY:Eigen3::Eigen,INTERFACE_INCLUDE_DIRECTORIES>"
                   -P ${CMAKE_CURRENT_SOURCE_DIR}/must_not_compile/check.cmake)
endforeach()

find_package(Python3 3.10 COMPONENTS Interpreter)
if(Python3_FOUND)
  add_test(NAME Faults.StillHaveTheirPlaces COMMAND Python3::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/faults/plant.py --check)
endif()

if(TARGET laminate)
  add_subdirectory(tools)
endif()
