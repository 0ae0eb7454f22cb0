laminate_require(CLI11)

add_executable(laminate trainer/main.cpp trainer/commands.cpp trainer/train.cpp trainer/world.cpp
                        trainer/session_cpu.cpp)
target_link_libraries(laminate PRIVATE laminate_program laminate::cpu CLI11::CLI11
                                       $<TARGET_NAME_IF_EXISTS:laminate::mpi>)
target_compile_definitions(laminate PRIVATE LAMINATE_VERSION="${PROJECT_VERSION}")
laminate_add_cuda_part(laminate trainer/session_cuda.cu $<TARGET_NAME_IF_EXISTS:laminate::cudnn>
                       $<TARGET_NAME_IF_EXISTS:laminate::nccl>)

add_executable(capture_explorer capture_explorer/main.cpp)
target_link_libraries(capture_explorer PRIVATE laminate_program laminate::cpu CLI11::CLI11)
target_compile_definitions(capture_explorer PRIVATE
  LAMINATE_TWO_BLOCKS="${CMAKE_CURRENT_SOURCE_DIR}/capture_explorer/two_blocks.safetensors")
laminate_add_cuda_part(capture_explorer capture_explorer/on_gpu.cu)

# Each lesson is built for the CPU as NAME, and by nvcc for the GPU as NAME_cuda. It fails if it does not learn.
file(GLOB lessons CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} [0-9]*.cpp)
foreach(source IN LISTS lessons)
  cmake_path(GET source STEM name)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE laminate_program laminate::cpu)
  add_test(NAME Lessons.${name} COMMAND ${name})
  if(LAMINATE_HAS_CUDA)
    laminate_as_cuda(wrapper ${source})
    add_executable(${name}_cuda ${wrapper})
    target_link_libraries(${name}_cuda PRIVATE laminate_program laminate::cuda)
    add_test(NAME Lessons.${name}_cuda COMMAND ${name}_cuda)
    set_tests_properties(Lessons.${name}_cuda PROPERTIES SKIP_REGULAR_EXPRESSION "no usable GPU")
  endif()
endforeach()
