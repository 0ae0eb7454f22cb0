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

# A lesson fails if it does not learn.
include(../cmake/Lessons.cmake)
file(GLOB lessons CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} [0-9]*.cpp)
laminate_add_lessons(${lessons})
