#pragma once
/// The layers, the optimizers and the trainer, with each back end that this build can compile: Cuda under
/// nvcc, and Cpu where Eigen is on the include path.

#include <laminate/layers/activations.hpp>
#include <laminate/layers/attention.hpp>
#include <laminate/layers/branch.hpp>
#include <laminate/layers/checkpoint.hpp>
#include <laminate/layers/concat.hpp>
#include <laminate/layers/cross_entropy.hpp>
#include <laminate/layers/embedding.hpp>
#include <laminate/layers/experts.hpp>
#include <laminate/layers/linear.hpp>
#include <laminate/layers/loop.hpp>
#include <laminate/layers/norm.hpp>
#include <laminate/layers/parallel.hpp>
#include <laminate/layers/pointwise_loss.hpp>
#include <laminate/layers/ponder.hpp>
#include <laminate/layers/repeat.hpp>
#include <laminate/layers/residual.hpp>
#include <laminate/layers/rg_lru.hpp>
#include <laminate/layers/samu.hpp>
#include <laminate/layers/scale.hpp>
#include <laminate/layers/stack.hpp>
#include <laminate/layers/swiglu.hpp>
#include <laminate/optim/adamw.hpp>
#include <laminate/optim/sgd.hpp>
#include <laminate/train/gradient_check.hpp>
#include <laminate/train/gradients.hpp>
#include <laminate/train/predictor.hpp>
#include <laminate/train/trainer.hpp>

#if !defined(__CUDACC__) || __has_include(<Eigen/Core>)
#include <laminate/cpu/operations.hpp>
#endif

#ifdef __CUDACC__
#include <laminate/cuda/operations.cuh>
#endif
