// The optimizers' arithmetic on one column, operation for operation as in the engine's `optim`.

enum : u32 {
  SGD,
  MOMENTUM,
  ADAGRAD,
  ROW_WISE_ADAGRAD,
  ADAM,
  FTRL,
  RMSPROP,
  KERAS_SGD,
  KERAS_MOMENTUM,
  KERAS_ADAGRAD,
  KERAS_ADAM,
  KERAS_FTRL,
  KERAS_RMSPROP,
};

// The engine's `FlatRule`.
struct Rule {
  u64 rounding_seed;
  u32 formula, variant, has_momentum;
  float safe_gradient, weight_decay, lr, keep, eps, momentum, share, alpha, rates[2];
  float l1, l2, beta, shrinkage, power;
};

constexpr u32 MAX_BUFFERS = 3;

// A value, and its state in each of the optimizer's buffers. Those that the optimizer lacks are zero.
struct Column {
  float w, a, b, c;
};

// Unlike fminf and fmaxf, it keeps a NaN.
__device__ inline float clip(float value, float limit) {
  return value < -limit ? -limit : value > limit ? limit : value;
}

// In double precision, so that it rounds as the host's powf does. Few rules need it, and it is long.
__device__ __noinline__ float power_of(float x, float power) { return float(pow(double(x), double(power))); }
__device__ inline float root_of(float x, float power) {
  return power == 0.5f ? sqrtf(x) : power_of(x, power);
}

// `square` is the sum of the squares of the key's gradients, for Keras. Row-wise Adagrad gets its row's rate
// as `lr`.
__device__ inline Column updated(const Rule& rule, float lr, Column old, float g, float square) {
  const float w = old.w, keep = rule.keep, eps = rule.eps, momentum = rule.momentum;
  switch (rule.formula) {
    case MOMENTUM: {
      const float buffer = momentum * old.a + rule.share * g;
      return {w - lr * (rule.variant ? g + momentum * buffer : buffer), buffer};
    }
    case ADAGRAD: {
      const float squares = old.a + g * g;
      return {w - lr * (g / (sqrtf(squares) + eps)), squares};
    }
    case ADAM: {
      const float first = old.a + rule.rates[0] * (g - old.a),
                  second = old.b + rule.rates[1] * (g * g - old.b);
      const float largest = rule.variant && second < old.c ? old.c : second;
      return {keep * w - lr * (first / (sqrtf(largest) + eps)), first, second, largest};
    }
    case FTRL: {
      const float squares = old.a + g * g, root = sqrtf(squares);
      const float linear = old.b + g - (root - sqrtf(old.a)) / lr * w;
      const float curvature = (rule.beta + root) / lr + rule.l2;
      const bool is_zero = fabsf(linear) <= rule.l1 || curvature == 0.0f;
      return {is_zero ? 0.0f : (copysignf(rule.l1, linear) - linear) / curvature, squares, linear};
    }
    case RMSPROP: {
      const float squares = rule.alpha * old.a + rule.rates[0] * g * g;
      const float old_mean = rule.has_momentum ? old.c : old.b;
      const float mean = rule.variant ? old_mean + rule.rates[0] * (g - old_mean) : 0.0f;
      const float deviation = sqrtf(rule.variant ? fmaxf(squares - mean * mean, 0.0f) : squares);
      const float step = momentum * (rule.has_momentum ? old.b : 0.0f) + g / (deviation + eps);
      return {w - lr * step, squares, rule.has_momentum ? step : mean, mean};
    }
    case KERAS_SGD:
      return {keep * w - lr * g};
    case KERAS_MOMENTUM: {
      const float velocity = momentum * old.a - lr * g;
      return {keep * w + (rule.variant ? momentum * velocity - lr * g : velocity), velocity};
    }
    case KERAS_ADAGRAD:
      return {keep * w - lr * g / sqrtf(old.a + square + eps), old.a + square};
    case KERAS_ADAM: {
      const float first = old.a + rule.rates[0] * (g - old.a),
                  second = old.b + rule.rates[1] * (square - old.b);
      const float largest = rule.variant ? fmaxf(old.c, second) : second;
      return {keep * w - lr * first / (sqrtf(largest) + eps), first, second, largest};
    }
    case KERAS_FTRL: {
      const float kept = keep * w, root = root_of(old.a + square, rule.power);
      const float linear =
          old.b + (g + rule.shrinkage * kept - (root - root_of(old.a, rule.power)) / lr * kept);
      const float curvature = (rule.beta + root) / lr + rule.l2;
      return {curvature == 0.0f ? 0.0f : (clip(linear, rule.l1) - linear) / curvature, old.a + square,
              linear};
    }
    case KERAS_RMSPROP: {
      const float squares = rule.alpha * old.a + rule.rates[0] * square;
      const float mean = rule.alpha * (rule.has_momentum ? old.c : old.b) + rule.rates[0] * g;
      const float variance = squares - mean * mean;
      const float step = lr * g / sqrtf((rule.variant && variance + eps > 0.0f ? variance : squares) + eps);
      const float velocity = rule.has_momentum ? momentum * old.b + step : step;
      return {keep * w - velocity, squares, rule.has_momentum ? velocity : mean, mean};
    }
    default:
      return {w - lr * g};
  }
}
