laminate_require(CLI11)

laminate_join(commands.cpp command/main.cpp command/commands.cpp command/export.cpp command/generate.cpp
              command/train.cpp command/world.cpp)
add_executable(laminate commands.cpp command/session_cpu.cpp)
laminate_compile_quickly(commands.cpp)
target_link_libraries(laminate PRIVATE laminate_program laminate::compiled CLI11::CLI11
                                       $<TARGET_NAME_IF_EXISTS:laminate::mpi>)

set(built_with "CPU")
if(LAMINATE_HAS_CUDA)
  string(JOIN " " cards ${CMAKE_CUDA_ARCHITECTURES})
  string(APPEND built_with ", CUDA ${CMAKE_CUDA_COMPILER_VERSION} for ${cards}")
endif()
foreach(library IN ITEMS cuDNN NCCL MPI)
  string(TOLOWER ${library} target)
  if(TARGET laminate::${target})
    string(APPEND built_with ", ${library}")
  endif()
endforeach()
target_compile_definitions(laminate PRIVATE LAMINATE_VERSION="${PROJECT_VERSION}" LAMINATE_BUILT_WITH="${built_with}")
laminate_add_cuda_part(laminate command/session_cuda.cu $<TARGET_NAME_IF_EXISTS:laminate::cudnn>
                       $<TARGET_NAME_IF_EXISTS:laminate::nccl>)

# Scripts know the command as build/examples/laminate.
set_target_properties(laminate PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/examples)
