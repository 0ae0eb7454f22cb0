#include "main.cpp"  // NOLINT(bugprone-suspicious-include)
