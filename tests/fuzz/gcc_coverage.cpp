// Lets libFuzzer guide code that gcc compiled, so that fuzzing needs no second compiler. gcc
// reports each basic block with a call, which is counted here in the kind of table that clang would
// fill. This file is not instrumented itself.
#include <array>
#include <cstddef>
#include <cstdint>

extern "C" {
int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size);
int LLVMFuzzerRunDriver(int* argc, char*** argv, int (*target)(const uint8_t*, size_t));
void __sanitizer_cov_8bit_counters_init(uint8_t* begin, uint8_t* end);
void __sanitizer_cov_pcs_init(const uintptr_t* begin, const uintptr_t* end);
}

namespace {

constexpr unsigned kSlotBits = 17;
std::array<uint8_t, size_t{1} << kSlotBits> counters;
std::array<uintptr_t, 2 * counters.size()> addresses_and_flags;

}  // namespace

// The linker sends gcc's calls here, as libFuzzer's own function of that name only exits.
extern "C" void __wrap___sanitizer_cov_trace_pc() {
  const auto address = reinterpret_cast<uintptr_t>(__builtin_return_address(0));
  // Counted from the table, so that slots are the same wherever the program is loaded.
  const uint64_t offset = address - reinterpret_cast<uintptr_t>(counters.data());
  const uint64_t slot = offset * 0x9E3779B97F4A7C15U >> (64 - kSlotBits);
  ++counters[slot];
  addresses_and_flags[2 * slot] = address;
}

// Only gcc reports comparisons of floats.
extern "C" void __sanitizer_cov_trace_cmpf(float, float) {}
extern "C" void __sanitizer_cov_trace_cmpd(double, double) {}

int main(int argc, char** argv) {
  __sanitizer_cov_8bit_counters_init(counters.data(), counters.data() + counters.size());
  __sanitizer_cov_pcs_init(addresses_and_flags.data(),
                           addresses_and_flags.data() + addresses_and_flags.size());
  return LLVMFuzzerRunDriver(&argc, &argv, LLVMFuzzerTestOneInput);
}
