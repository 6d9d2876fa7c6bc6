// A kernel's refusal of a value, which `emulator.py` raises once the kernel has ended.

namespace emulator {

template <class... Values> void refuse(const char* format, Values... values) {
  static char text[256] = "refused: ";
  if (!fault) __builtin_snprintf(text + 9, sizeof text - 9, format, values...), fault = text;
}

}  // namespace emulator
