cmake_minimum_required(VERSION 3.25)
project(laminate VERSION 0.1.0 LANGUAGES CXX)

option(LAMINATE_BUILD_EXAMPLES "Build the trainer and the lessons" ${PROJECT_IS_TOP_LEVEL})
option(LAMINATE_BUILD_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})
option(LAMINATE_BUILD_BENCHMARKS "Build the benchmarks" ${PROJECT_IS_TOP_LEVEL})
option(LAMINATE_WARNINGS_AS_ERRORS "Fail our own programs' build on a warning" OFF)
set(LAMINATE_CUDA AUTO CACHE STRING "Build the CUDA back end: ON, OFF, or AUTO for wherever nvcc is found")
set(LAMINATE_CUDNN AUTO CACHE STRING "Offer laminate::cudnn: ON, OFF, or AUTO for wherever it is found")
set(LAMINATE_MPI AUTO CACHE STRING "Offer laminate::mpi: ON, OFF, or AUTO for wherever it is found")
set(LAMINATE_NCCL AUTO CACHE STRING "Offer laminate::nccl: ON, OFF, or AUTO for wherever it is found")
set(LAMINATE_CPU_ARCH native CACHE STRING "The -march of our own programs; empty for the compiler's default")

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "The build type" FORCE)
endif()

include(cmake/Cuda.cmake)
include(cmake/Dependencies.cmake)

laminate_require(Eigen3)
laminate_require(nlohmann_json)
find_package(OpenMP REQUIRED COMPONENTS CXX)

add_library(laminate_headers INTERFACE)
target_include_directories(laminate_headers INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_compile_features(laminate_headers INTERFACE cxx_std_20)
target_link_libraries(laminate_headers INTERFACE nlohmann_json::nlohmann_json)

add_library(laminate_cpu INTERFACE)
add_library(laminate::cpu ALIAS laminate_cpu)
target_link_libraries(laminate_cpu INTERFACE laminate_headers Eigen3::Eigen OpenMP::OpenMP_CXX)
# A square root that may set errno keeps the update's loop from being vectorised.
target_compile_options(laminate_cpu INTERFACE
  $<$<COMPILE_LANGUAGE:CXX>:-fno-math-errno>
  $<$<COMPILE_LANG_AND_ID:CUDA,NVIDIA>:-Xcompiler=-fno-math-errno,${OpenMP_CXX_FLAGS}>)
# Under nvcc, Eigen is for the host alone.
target_compile_definitions(laminate_cpu INTERFACE $<$<COMPILE_LANGUAGE:CUDA>:EIGEN_NO_CUDA>)

if(LAMINATE_HAS_CUDA)
  add_library(laminate_cuda INTERFACE)
  add_library(laminate::cuda ALIAS laminate_cuda)
  if("cuda_std_20" IN_LIST CMAKE_CUDA_COMPILE_FEATURES)
    target_compile_features(laminate_cuda INTERFACE cuda_std_20)
  else() # CMake learned it in 3.25.2
    target_compile_options(laminate_cuda INTERFACE $<$<COMPILE_LANGUAGE:CUDA>:-std=c++20>)
  endif()
  target_link_libraries(laminate_cuda INTERFACE laminate_headers CUDA::cublasLt ${CMAKE_DL_LIBS})
  include(cmake/Cudnn.cmake)
endif()
include(cmake/Ranks.cmake)

if(LAMINATE_BUILD_EXAMPLES OR LAMINATE_BUILD_TESTS OR LAMINATE_BUILD_BENCHMARKS)
  include(cmake/Programs.cmake)
endif()
if(LAMINATE_BUILD_TESTS)
  enable_testing()
endif()
if(LAMINATE_BUILD_EXAMPLES)
  add_subdirectory(examples)
endif()
if(LAMINATE_BUILD_BENCHMARKS)
  add_subdirectory(benchmarks)
endif()
if(LAMINATE_BUILD_TESTS)
  add_subdirectory(tests)
endif()
