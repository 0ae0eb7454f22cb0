#pragma once

#include <laminate/cuda/cudnn/cudnn.hpp>
