/* The suite of test_paths.c on CUDA GPUs, in a program that does not link the scripted NCCL. */
#define WITH_GPUS
#include "exchange/test_paths.c" // NOLINT(bugprone-suspicious-include)
