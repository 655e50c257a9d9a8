// Runs a model with an ortops node from C++. It needs ONNX Runtime 1.30 or newer, and no Python:
//
//   g++ -std=c++17 examples/run_attention.cc -I ORT/include -L ORT/lib -lonnxruntime -o attention
//   LD_LIBRARY_PATH=ORT/lib ./attention PATH/TO/libortops.so models/ragged/model.onnx
#include <onnxruntime_cxx_api.h>

#include <iostream>
#include <vector>

template <class T>
Ort::Value tensor(std::vector<T>& data, std::vector<int64_t> shape) {
  const auto memory = Ort::MemoryInfo::CreateCpu(OrtDeviceAllocator, OrtMemTypeDefault);
  return Ort::Value::CreateTensor(memory, data.data(), data.size(), shape.data(), shape.size());
}

int main(int argc, char** argv) try {
  if (argc != 3) {
    std::cerr << "usage: " << argv[0] << " LIBRARY MODEL\n";
    return 2;
  }
  Ort::Env env;
  Ort::SessionOptions options;
  options.RegisterCustomOpsLibrary(argv[1]);  // the only line that is about ortops
  Ort::Session session(env, argv[2], options);

  // One sequence of two tokens, with 4 query heads and 2 KV heads of 4 channels. A query of zeros
  // weighs both keys alike, so every head returns the mean of its two values.
  std::vector<float> query(2 * 16, 0.f), key(2 * 8, 1.f);
  std::vector<float> value = {0, 1, 2, 3, 4, 5, 6, 7, 2, 3, 4, 5, 6, 7, 8, 9};
  std::vector<int32_t> offsets = {0, 2};
  const Ort::Value inputs[] = {tensor(query, {2, 16}), tensor(key, {2, 8}), tensor(value, {2, 8}),
                               tensor(offsets, {2}), tensor(offsets, {2})};
  const char* names[] = {"query", "key", "value", "cumulative_query_length",
                         "cumulative_key_length"};
  const char* output_name = "output";
  const auto outputs = session.Run(Ort::RunOptions(), names, inputs, 5, &output_name, 1);

  const float* first_token = outputs[0].GetTensorData<float>();
  for (int i = 0; i < 16; ++i) std::cout << first_token[i] << (i < 15 ? ' ' : '\n');
} catch (const Ort::Exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
