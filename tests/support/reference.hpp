#pragma once
/// The files in tests/data, which the scripts in tests/reference write.

#include <filesystem>
#include <laminate/core/buffer.hpp>
#include <string>

namespace laminate::test {

inline std::filesystem::path data_folder() { return LAMINATE_TEST_DATA; }

/// A tensor of a file there. A vector comes as one row.
template <class T = float>
HostMatrix<T> reference(const std::filesystem::path& file, const std::string& tensor);

}  // namespace laminate::test
