# Fails if a header under ROOT includes one from a later level, or a dependency that belongs to another level.
#
# Each folder is a level. A header that lies directly in a folder with sub-folders has the level of that folder's own
# entry: the layer contract comes before all layers, and the CUDA operations after all kernels.

cmake_minimum_required(VERSION 3.25)

set(levels
    core memory runtime ops
    cpu
    cuda/arch cuda/runtime cuda/cudnn cuda/elementwise cuda/reduce cuda/gemm cuda/attention cuda/scan
    cuda/delta cuda/megakernel cuda
    params optim
    layers layers/basic layers/combinators layers/losses layers/sequence layers/image layers/encodings
    layers/transformer layers/recurrent layers/moe layers/host
    distributed train io paging
    models models/families models/hf
    compiled)

# Released paths of headers that now lie elsewhere. Each is one include, which the library itself does not use.
set(forwarding
    cuda/attention/cudnn.hpp cuda/nccl.cuh layers/cross_entropy.hpp layers/loss.hpp layers/pointwise.hpp layers/scale.hpp
    layers/experts.hpp layers/scan.hpp models/pool_checkpoint.hpp models/pretrained.hpp train/mpi.hpp)

# Later levels are written over either back end, so they name neither. These are the exceptions.
set(may_name_a_back_end "^(compiled/|distributed/nccl\\.cuh$)")

function(rank_of header result)
  cmake_path(GET header PARENT_PATH folder)
  list(FIND levels "${folder}" rank)
  if(rank LESS 0)
    message(SEND_ERROR "${header} lies in a folder that is no level")
  endif()
  set(${result} ${rank} PARENT_SCOPE)
endfunction()

file(GLOB_RECURSE headers RELATIVE ${ROOT} ${ROOT}/*/*)
list(FILTER headers INCLUDE REGEX "/")
if(NOT headers)
  message(FATAL_ERROR "no headers under ${ROOT}")
endif()

foreach(header IN LISTS forwarding)
  file(STRINGS ${ROOT}/${header} lines REGEX ".")
  if(NOT lines MATCHES "^#pragma once;#include <laminate/[^;]*>$")
    message(SEND_ERROR "${header} must only forward to another header")
  endif()
  list(REMOVE_ITEM headers ${header})
endforeach()

foreach(header IN LISTS headers)
  rank_of(${header} rank)
  string(REGEX MATCH "^[^/]+" top ${header})
  file(STRINGS ${ROOT}/${header} includes REGEX "^#include")
  foreach(line IN LISTS includes)
    set(allowed ON)
    if(line MATCHES "<laminate/(([^/>]+)[^>]*)>")
      set(included ${CMAKE_MATCH_1})
      set(other_top ${CMAKE_MATCH_2})
      rank_of(${included} other)
      if(other GREATER rank OR included IN_LIST forwarding)
        set(allowed OFF)
      elseif(other_top MATCHES "^(cpu|cuda)$" AND NOT other_top STREQUAL top AND NOT header MATCHES ${may_name_a_back_end})
        set(allowed OFF)
      endif()
    elseif((line MATCHES "<Eigen" AND NOT top STREQUAL "cpu") OR (line MATCHES "<nlohmann" AND NOT top STREQUAL "io")
           OR (line MATCHES "<(cuda|cublas|cub/|thrust)" AND NOT top STREQUAL "cuda"))
      set(allowed OFF)
    endif()
    if(NOT allowed)
      message(SEND_ERROR "${header} may not ${line}")
    endif()
  endforeach()
endforeach()
