# laminate::cudnn, where cuDNN and its frontend's headers are found. Those come in NVIDIA's Python package
# nvidia-cudnn-frontend; set CUDNN_FRONTEND_INCLUDE_DIR if they lie elsewhere.

if(NOT LAMINATE_CUDNN)
  return()
endif()

execute_process(COMMAND python3 -c "import site; print(*site.getsitepackages(), site.getusersitepackages(), sep=';')"
                OUTPUT_VARIABLE site_packages OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
find_path(CUDNN_FRONTEND_INCLUDE_DIR cudnn_frontend.h HINTS ${site_packages} PATH_SUFFIXES include)
find_path(CUDNN_INCLUDE_DIR cudnn.h HINTS ${CUDAToolkit_INCLUDE_DIRS})
find_library(CUDNN_LIBRARY cudnn HINTS ${CUDAToolkit_LIBRARY_DIR} ${CUDAToolkit_BIN_DIR}/../lib64)

foreach(needed CUDNN_FRONTEND_INCLUDE_DIR CUDNN_INCLUDE_DIR CUDNN_LIBRARY)
  if(NOT ${needed})
    laminate_do_without(LAMINATE_CUDNN "cuDNN (${needed})")
    return()
  endif()
endforeach()

set(laminate_cudnn_source ${CMAKE_CURRENT_BINARY_DIR}/laminate_cudnn.cpp)
file(CONFIGURE OUTPUT ${laminate_cudnn_source} CONTENT "#include <laminate/cuda/cudnn/cudnn.hpp>\n")
add_library(laminate_cudnn STATIC EXCLUDE_FROM_ALL ${laminate_cudnn_source})
add_library(laminate::cudnn ALIAS laminate_cudnn)
set_target_properties(laminate_cudnn PROPERTIES POSITION_INDEPENDENT_CODE ON)
target_compile_definitions(laminate_cudnn PUBLIC LAMINATE_WITH_CUDNN PRIVATE CUDNN_FRONTEND_SKIP_JSON_LIB)
target_compile_options(laminate_cudnn PRIVATE -O0) # it only describes graphs, and takes minutes to optimise
target_include_directories(laminate_cudnn SYSTEM PRIVATE ${CUDNN_FRONTEND_INCLUDE_DIR} ${CUDNN_INCLUDE_DIR})
target_link_libraries(laminate_cudnn PUBLIC laminate_cuda PRIVATE ${CUDNN_LIBRARY} CUDA::nvrtc)
