# The optional back ends. Each is ON, OFF, or AUTO for wherever it is found.

foreach(laminate_option IN ITEMS CUDA CUDNN MPI NCCL)
  if(NOT DEFINED LAMINATE_${laminate_option})
    set(LAMINATE_${laminate_option} AUTO CACHE STRING "Laminate's use of ${laminate_option}: ON, OFF or AUTO")
  endif()
endforeach()
