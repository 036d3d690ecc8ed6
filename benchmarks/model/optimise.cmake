# Optimising only the code that runs for each token makes the build several times shorter.
function(optimise_hot_code)
  target_compile_options(ggml-cpu PRIVATE -O3)
  target_compile_options(ggml-base PRIVATE -O2)
  target_compile_options(llama PRIVATE -O1)
endfunction()
cmake_language(DEFER CALL optimise_hot_code)
