# The optional compiled library, from the sources in `laminate_source_dir`. It holds all that does not depend on a net.
# A project builds it only if it links it, and with its own compiler and flags, so that they suit its machine.

function(laminate_add_compiled name back_end)
  list(TRANSFORM ARGN PREPEND ${laminate_source_dir}/ OUTPUT_VARIABLE sources)
  add_library(laminate_${name} STATIC EXCLUDE_FROM_ALL ${sources})
  add_library(laminate::${name} ALIAS laminate_${name})
  set_target_properties(laminate_${name} PROPERTIES POSITION_INDEPENDENT_CODE ON)
  target_link_libraries(laminate_${name} PUBLIC ${back_end})
  target_compile_definitions(laminate_${name} PUBLIC LAMINATE_COMPILED)
endfunction()

laminate_add_compiled(compiled laminate_cpu runtime.cpp io.cpp cpu_kernels.cpp cpu_fp32.cpp cpu_bf16.cpp)
# The sanitized tests link their own copy of this object in its place, so it must hold nothing else.
set_source_files_properties(${laminate_source_dir}/io.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

if(TARGET laminate_cuda AND CMAKE_CUDA_COMPILER_LOADED)
  laminate_add_compiled(compiled_cuda laminate_cuda cuda_kernels.cu cuda_delta.cu cuda_fp32.cu cuda_bf16.cu cuda_fp8.cu)
  target_compile_definitions(laminate_compiled_cuda PUBLIC LAMINATE_COMPILED_CUDA)
  target_link_libraries(laminate_compiled_cuda INTERFACE $<LINK_ONLY:laminate_compiled>)
endif()
