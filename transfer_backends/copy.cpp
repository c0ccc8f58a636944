// The loop behind copying.py.
#include <cstdint>
#include <cstring>
#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace {

struct Piece {
    int64_t target, source, length;
};

#ifdef __x86_64__
// memcpy reads each line of a short target before it overwrites it. Streaming stores do not, and leave the cache
// to the model. The hardware cannot guess where the next piece starts, so its head is fetched during this one's tail.
__attribute__((target("avx"))) void stream(char* target, const char* source, int64_t length, const char* next) {
    constexpr int64_t LINE = 64, AHEAD = 1024;
    int64_t at = -reinterpret_cast<intptr_t>(target) & (LINE - 1);
    std::memcpy(target, source, at);
    for (; at + LINE <= length; at += LINE) {
        __builtin_prefetch(at + AHEAD < length ? source + at + AHEAD : next + (at + AHEAD - length));
        for (int64_t half = at; half < at + LINE; half += 32)
            _mm256_stream_si256(reinterpret_cast<__m256i*>(target + half),
                                _mm256_loadu_si256(reinterpret_cast<const __m256i*>(source + half)));
    }
    std::memcpy(target + at, source + at, length - at);
}
#endif

}  // namespace

extern "C" __attribute__((visibility("default"))) void pd_copy(const Piece* pieces, int64_t count,
                                                               [[maybe_unused]] bool read_soon) {
    for (int64_t index = 0; index < count; ++index) {
        auto target = reinterpret_cast<char*>(pieces[index].target);
        auto source = reinterpret_cast<const char*>(pieces[index].source);
        int64_t length = pieces[index].length;
#ifdef __x86_64__
        if (!read_soon && length >= 1024 && __builtin_cpu_supports("avx")) {
            stream(target, source, length, reinterpret_cast<const char*>(pieces[index + (index + 1 < count)].source));
            continue;
        }
#endif
        std::memcpy(target, source, length);
    }
#ifdef __x86_64__
    _mm_sfence();
#endif
}
