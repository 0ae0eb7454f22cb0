#include "second_unit.cpp"  // NOLINT(bugprone-suspicious-include)
