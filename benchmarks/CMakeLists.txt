laminate_require(benchmark)

# A scenario has NAME.cpp, with main and its CPU cases, and NAME.cu, with its GPU cases.
function(add_scenario name)
  add_executable(${name} ${name}.cpp)
  target_link_libraries(${name} PRIVATE laminate_program laminate::cpu benchmark::benchmark)
  if(LAMINATE_HAS_CUDA)
    add_library(${name}_cuda OBJECT ${name}.cu)
    target_link_libraries(${name}_cuda PRIVATE laminate_program laminate::cuda benchmark::benchmark)
    target_link_libraries(${name} PRIVATE ${name}_cuda)
    target_compile_definitions(${name} PRIVATE LAMINATE_WITH_CUDA)
  endif()
endfunction()

add_scenario(linear_stack)
