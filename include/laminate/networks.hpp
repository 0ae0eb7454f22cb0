#pragma once
/// laminate.hpp, and the layers, losses and rules of encoders, image models and fields. They have a header of their own
/// since a program may well have its own Tanh or Dropout, which ours would make ambiguous after `using namespace
/// laminate`.

#include <laminate/laminate.hpp>
#include <laminate/layers/basic/constant_scale.hpp>
#include <laminate/layers/basic/dropout.hpp>
#include <laminate/layers/basic/more_activations.hpp>
#include <laminate/layers/combinators/add.hpp>
#include <laminate/layers/encodings/fourier_features.hpp>
#include <laminate/layers/encodings/hash_grid.hpp>
#include <laminate/layers/image/conv.hpp>
#include <laminate/layers/image/norms.hpp>
#include <laminate/layers/image/pool.hpp>
#include <laminate/layers/losses/capped_linear.hpp>
#include <laminate/layers/losses/loss_sum.hpp>
#include <laminate/layers/losses/more_losses.hpp>
#include <laminate/layers/losses/weighted.hpp>
#include <laminate/layers/moe/dropless_experts.hpp>
#include <laminate/layers/recurrent/gated_delta_net.hpp>
#include <laminate/layers/sequence/class_token.hpp>
#include <laminate/layers/sequence/pool.hpp>
#include <laminate/layers/sequence/positions.hpp>
#include <laminate/layers/transformer/glu.hpp>
#include <laminate/optim/muon.hpp>
#include <laminate/optim/sparse_adam.hpp>
#include <laminate/train/device_net.hpp>
