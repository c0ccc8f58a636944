// Runs one kernel call on a machine that has no Python. Standard input holds the kernel's name and
// its arguments, each a 64-bit size and then that many bytes, or -1 and then an 8-byte value.
// Every buffer is written back to standard output afterwards.
#include <cstdio>
#include <map>
#include <string>

#include "kernels.cpp"

int main() {
  const std::map<std::string, void*> kernels = {
      {"linear", (void*)pd_linear},     {"embed", (void*)pd_embed},       {"norm", (void*)pd_norm},
      {"select", (void*)pd_select},     {"rotation", (void*)pd_rotation}, {"write_kv", (void*)pd_write_kv},
      {"route", (void*)pd_route}, {"mix", (void*)pd_mix}, {"add_rows", (void*)pd_add_rows},
      {"write_latent", (void*)pd_write_latent}, {"select_tokens", (void*)pd_select_tokens},
      {"latent_attention", (void*)pd_latent_attention},
      {"convolve", (void*)pd_convolve}, {"scan", (void*)pd_scan},
      {"group_squares", (void*)pd_group_squares}, {"gated_norm", (void*)pd_gated_norm},
      {"attention", (void*)pd_attention}, {"sample", (void*)pd_sample}};
  std::vector<std::string> buffers;
  std::vector<i64> fields;
  buffers.reserve(64);
  for (i64 size, value; fread(&size, 8, 1, stdin) == 1; fields.push_back(value)) {
    if (size >= 0) value = (i64)buffers.emplace_back(size, 0).data();
    if (size && !fread(size < 0 ? &value : (void*)value, size < 0 ? 8 : size, 1, stdin)) return 1;
  }
  Threads threads(2);
  const Call call{(decltype(Call::kernel))kernels.at(buffers[0]), &fields[1]};
  pd_run(threads, &call, 0, 1);
  for (size_t i = 2; i < buffers.size(); i++) fwrite(buffers[i].data(), 1, buffers[i].size(), stdout);
}
