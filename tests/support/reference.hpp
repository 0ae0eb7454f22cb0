#pragma once
/// The files in tests/data, which the scripts in tests/reference write.

#include <filesystem>
#include <laminate/core/buffer.hpp>
#include <string>

namespace laminate::test {

/// tests/data, or $LAMINATE_TEST_DATA for a binary that has been moved.
std::filesystem::path data_folder();

/// A tensor of a file there. A vector comes as one row.
template <class T = float>
HostMatrix<T> reference(const std::filesystem::path& file, const std::string& tensor);

}  // namespace laminate::test
