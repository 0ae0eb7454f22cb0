/// Files, and the formats in them.

#include <laminate/io/bitsandbytes-inl.hpp>
#include <laminate/io/checkpoint_file-inl.hpp>
#include <laminate/io/checkpoint_folder-inl.hpp>
#include <laminate/io/checkpoint_writer-inl.hpp>
#include <laminate/io/dataset-inl.hpp>
#include <laminate/io/explain_json-inl.hpp>
#include <laminate/io/file-inl.hpp>
#include <laminate/io/folder-inl.hpp>
#include <laminate/io/safetensors-inl.hpp>
#include <laminate/io/token_file-inl.hpp>
#include <laminate/io/weight_files-inl.hpp>
#include <laminate/io/weights-inl.hpp>
#include <laminate/models/hf/config-inl.hpp>
#include <laminate/models/hf/export-inl.hpp>
#include <laminate/models/hf/peft_folder-inl.hpp>
