# llama-cpp-python forces llama.cpp's "common" library on, which is half of the build and which
# no Python code loads. A plain variable, set inside llama.cpp's own project, shadows that choice.
set(LLAMA_BUILD_COMMON OFF)
