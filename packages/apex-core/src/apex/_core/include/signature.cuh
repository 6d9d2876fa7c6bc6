// Describes a kernel's parameters in the codes of Python's struct module. Every translation unit
// ends by asserting that they are the codes that Python packs.

// A kernel parameter of N values. Index it directly: taking its address copies it to local memory.
template <class T, int N> struct Array {
  T at[N];
  INLINE const T& operator[](int i) const { return at[i]; }
};

// What the copy engine knows of a matrix. Declare the parameter `const __grid_constant__`.
#ifdef __CUDA_ARCH__
struct alignas(64) TensorMap { u64 words[16]; };
#endif

template <char CODE, int COUNT> struct Slot { static constexpr char code = CODE; };
template <class... Slots> struct SlotList {};

template <class T> struct SlotOf;
template <class T> struct SlotOf<T*> { using Type = Slot<'P', 1>; };
template <> struct SlotOf<i64> { using Type = Slot<'q', 1>; };
template <> struct SlotOf<u64> { using Type = Slot<'Q', 1>; };
template <> struct SlotOf<int> { using Type = Slot<'i', 1>; };
template <> struct SlotOf<u32> { using Type = Slot<'I', 1>; };
template <> struct SlotOf<float> { using Type = Slot<'f', 1>; };
template <> struct SlotOf<double> { using Type = Slot<'d', 1>; };
template <> struct SlotOf<TensorMap> { using Type = Slot<'T', 1>; };
template <class T, int N> struct SlotOf<Array<T, N>> {
  using Type = Slot<SlotOf<T>::Type::code, N>;
};

template <class Function> struct Signature;
template <class... Parameters> struct Signature<void(Parameters...)> {
  using Slots = SlotList<typename SlotOf<Parameters>::Type...>;
};
