// Runs one kernel call on a machine that has no Python. Standard input holds the kernel's name and
// its arguments, each a 64-bit size and then that many bytes, or -1 and then an 8-byte value,
// or -2 and then the index of an earlier field that this one repeats.
// Every buffer is written back to standard output afterwards.
#include <cstdio>
#include <map>
#include <string>

#include "kernels.cpp"

#define KERNEL(name) {#name, (void*)pd_##name}

int main() {
  const std::map<std::string, void*> kernels = {
      KERNEL(add_rows), KERNEL(attention), KERNEL(compress), KERNEL(compressed_attention), KERNEL(convolve),
      KERNEL(embed), KERNEL(gated_norm), KERNEL(group_squares), KERNEL(grouped_linear), KERNEL(hyper_collapse),
      KERNEL(hyper_combine), KERNEL(hyper_expand), KERNEL(hyper_gates), KERNEL(latent_attention), KERNEL(linear),
      KERNEL(mix), KERNEL(multiply), KERNEL(norm), KERNEL(qk_mean_squares), KERNEL(rotation), KERNEL(route),
      KERNEL(sample), KERNEL(scan), KERNEL(select), KERNEL(select_entries), KERNEL(select_tokens), KERNEL(write_kv),
      KERNEL(write_latent)};
  std::vector<std::string> buffers;
  std::vector<i64> fields;
  buffers.reserve(64);
  for (i64 size, value; fread(&size, 8, 1, stdin) == 1; fields.push_back(value)) {
    if (size >= 0) value = (i64)buffers.emplace_back(size, 0).data();
    if (size && !fread(size < 0 ? &value : (void*)value, size < 0 ? 8 : size, 1, stdin)) return 1;
    if (size == -2) value = fields.at(value);
  }
  Threads threads(2);
  const Call call{(decltype(Call::kernel))kernels.at(buffers[0]), &fields[1]};
  pd_run(threads, &call, 0, 1);
  for (size_t i = 2; i < buffers.size(); i++) fwrite(buffers[i].data(), 1, buffers[i].size(), stdout);
}
