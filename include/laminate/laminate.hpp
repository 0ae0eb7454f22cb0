#pragma once
/// The layers, the optimizers and the trainer, with each back end that this build can compile: Cuda under
/// nvcc, and Cpu where Eigen is on the include path.

#include <laminate/layers/basic/activations.hpp>
#include <laminate/layers/basic/embedding.hpp>
#include <laminate/layers/basic/linear.hpp>
#include <laminate/layers/basic/norm.hpp>
#include <laminate/layers/basic/scale.hpp>
#include <laminate/layers/combinators/any_layer.hpp>
#include <laminate/layers/combinators/checkpoint.hpp>
#include <laminate/layers/combinators/concat.hpp>
#include <laminate/layers/combinators/loop.hpp>
#include <laminate/layers/combinators/parallel.hpp>
#include <laminate/layers/combinators/repeat.hpp>
#include <laminate/layers/combinators/residual.hpp>
#include <laminate/layers/combinators/stack.hpp>
#include <laminate/layers/combinators/where.hpp>
#include <laminate/layers/host/branch.hpp>
#include <laminate/layers/losses/cross_entropy.hpp>
#include <laminate/layers/losses/pointwise_loss.hpp>
#include <laminate/layers/losses/ponder.hpp>
#include <laminate/layers/moe/experts.hpp>
#include <laminate/layers/recurrent/rg_lru.hpp>
#include <laminate/layers/recurrent/samu.hpp>
#include <laminate/layers/transformer/attention.hpp>
#include <laminate/layers/transformer/swiglu.hpp>
#include <laminate/optim/adamw.hpp>
#include <laminate/optim/eight_bit.hpp>
#include <laminate/optim/sgd.hpp>
#include <laminate/train/gradient_check.hpp>
#include <laminate/train/gradients.hpp>
#include <laminate/train/predictor.hpp>
#include <laminate/train/trainer.hpp>

#if !defined(__CUDACC__) || __has_include(<Eigen/Core>)
#include <laminate/compiled/cpu.hpp>
#include <laminate/cpu/operations.hpp>
#endif

#ifdef __CUDACC__
#include <laminate/compiled/cuda.cuh>
#include <laminate/cuda/operations.cuh>
#endif
