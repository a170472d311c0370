//! The dense part of a training step: a perceptron with two hidden layers, trained by SGD on a squared error.

use ndarray::linalg::general_mat_mul;
use ndarray::{Array2, ArrayView2, ArrayViewMut2};
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

const HIDDEN: usize = 256;
const LEARNING_RATE: f32 = 1e-3;

pub struct Perceptron {
    layers: [Array2<f32>; 3],
}

impl Perceptron {
    pub fn new(width: usize) -> Self {
        let mut random = SmallRng::seed_from_u64(0);
        let layer = |shape @ (inputs, _): (usize, usize)| {
            Array2::from_shape_simple_fn(shape, || random.random_range(-1.0..1.0) / (inputs as f32).sqrt())
        };
        Self { layers: [(width, HIDDEN), (HIDDEN, HIDDEN), (HIDDEN, 1)].map(layer) }
    }

    /// Trains on the samples, whose labels alternate, and writes their gradients. Gives the loss.
    pub fn step(&mut self, samples: &[f32], grads: &mut [f32]) -> f32 {
        let shape = (samples.len() / self.layers[0].nrows(), self.layers[0].nrows());
        // Squashing the inputs keeps the loss finite, however long the table is trained.
        let samples = ArrayView2::from_shape(shape, samples).expect("they are whole rows");
        let mut inputs = vec![samples.mapv(|value| value / (1.0 + value.abs()))];
        for layer in &self.layers[..2] {
            inputs.push(inputs[inputs.len() - 1].dot(layer).mapv_into(|value| value.max(0.0)));
        }
        let mut error = inputs[2].dot(&self.layers[2]);
        error.iter_mut().step_by(2).for_each(|prediction| *prediction -= 1.0);
        let loss = error.iter().map(|error| error * error).sum::<f32>() / (2 * shape.0) as f32;

        let mut gradient = error / shape.0 as f32;
        for (at, (layer, input)) in self.layers.iter_mut().zip(&inputs).enumerate().rev() {
            let mut before = gradient.dot(&layer.t());
            general_mat_mul(-LEARNING_RATE, &input.t(), &gradient, 1.0, layer);
            let slope =
                |input: f32| if at == 0 { (1.0 - input.abs()).powi(2) } else { f32::from(input > 0.0) };
            before.zip_mut_with(input, |gradient, &input| *gradient *= slope(input));
            gradient = before;
        }
        ArrayViewMut2::from_shape(shape, grads).expect("they are as many").assign(&gradient);
        loss
    }
}

#[test]
fn the_gradients_are_those_of_the_loss_and_it_falls() {
    let (samples, mut grads, step) = ([0.5, -1.0, 2.0, 0.25, -0.5, 1.5], [0.0; 6], 1e-2);
    let mut model = Perceptron::new(3);
    let first = model.step(&samples, &mut grads);
    for at in 0..samples.len() {
        let [below, above] = [-step, step].map(|change| {
            let mut moved = samples;
            moved[at] += change;
            Perceptron::new(3).step(&moved, &mut [0.0; 6])
        });
        let slope = (above - below) / (2.0 * step);
        assert!((slope - grads[at]).abs() < 1e-4 + 0.1 * slope.abs(), "{slope} and {}", grads[at]);
    }
    assert!(model.step(&samples, &mut grads) < first);
}
