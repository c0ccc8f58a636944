// Writes llama.cpp's float32 logits for windows of tokens, with its default settings.
// llama-perplexity can save logits too, but it raises those that are 16 below the best, which biases a KL divergence.
//
// Usage: llama-logits MODEL THREADS WINDOW TOKENS_FILE LOGITS_FILE
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "llama.h"

void require(bool done, const char* what) {
  if (done) return;
  fprintf(stderr, "cannot %s\n", what);
  exit(1);
}

int main(int argc, char** argv) {
  require(argc == 6, "read the arguments");
  const int threads = atoi(argv[2]), window = atoi(argv[3]);
  FILE *input = fopen(argv[4], "rb"), *output = fopen(argv[5], "wb");
  require(input && output, "open the files");

  llama_backend_init();
  llama_model* model = llama_model_load_from_file(argv[1], llama_model_default_params());
  require(model, "load the model");
  llama_context_params settings = llama_context_default_params();
  settings.n_ctx = settings.n_batch = window;
  settings.n_threads = settings.n_threads_batch = threads;
  llama_context* context = llama_init_from_model(model, settings);
  require(context, "make a context");

  const size_t vocab_size = llama_vocab_n_tokens(llama_model_get_vocab(model));
  llama_batch_ext* batch = llama_batch_ext_init(context);
  std::vector<llama_token> tokens(window);
  while (fread(tokens.data(), sizeof(llama_token), window, input) == tokens.size()) {
    llama_memory_clear(llama_get_memory(context), true);
    llama_batch_ext_clear(batch);
    for (llama_pos position = 0; position < window; position++) {
      require(llama_batch_ext_add_token(batch, 0, tokens[position]) == position, "add a token");
      llama_batch_ext_set_pos(batch, position, &position);
      llama_batch_ext_set_output_logits(batch, position, true);
    }
    require(llama_process(context, LLAMA_PROCESS_TYPE_DECODE, batch) == 0, "run the model");
    for (int row = 0; row < window; row++)
      require(fwrite(llama_get_logits_ith(context, row), sizeof(float), vocab_size, output) == vocab_size, "write");
  }
  require(fclose(output) == 0, "write");
}
