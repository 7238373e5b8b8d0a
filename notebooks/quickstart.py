"""Train a small Flax classifier on scikit-learn's digits, and put 98% prediction sets on it."""

import jax
import optax
from flax import nnx
from sklearn.datasets import load_digits

import jaxconf as jc

ALPHA = 0.02
shuffle, aps_key, raps_key, study_key = jax.random.split(jax.random.key(0), 4)

images, labels = load_digits(return_X_y=True)
order = jax.random.permutation(shuffle, len(labels))
images, labels = images[order] / 16, labels[order]

# 1. Train on 300 images. The rest never touch the model.
rngs = nnx.Rngs(0)
model = nnx.Sequential(nnx.Linear(64, 32, rngs=rngs), nnx.relu, nnx.Linear(32, 10, rngs=rngs))
optimizer = nnx.Optimizer(model, optax.adam(0.01), wrt=nnx.Param)


@nnx.jit
def train_step(model, optimizer, x, y):
    def loss(model):
        return optax.softmax_cross_entropy_with_integer_labels(model(x), y).mean()

    optimizer.update(model, nnx.grad(loss)(model))


for _ in range(100):
    train_step(model, optimizer, images[:300], labels[:300])
probs, labels = jax.nn.softmax(model(images[300:])), labels[300:]
print(f"Accuracy on {len(labels):,} held-out images: {(probs.argmax(axis=1) == labels).mean():.3f}\n")

# 2. Calibrate on 500 of the held-out images, and predict sets for the others.
calibration = jc.calibrate(probs[:500], labels[:500], ALPHA)
sets = calibration.predict(probs[500:])
print(calibration)
for label, members in zip(labels[500:512], jc.decode(sets[:12], range(10)), strict=True):
    print(f"  true digit {label}: {members}")

# 3. One split can be lucky. Check coverage over thousands, the same ones for each score.
for name, scores in {
    "LAC": jc.scores.lac(probs),
    "APS": jc.scores.aps(probs, key=aps_key),
    "RAPS": jc.scores.raps(probs, penalty=0.1, k_reg=1, key=raps_key),
}.items():
    print(
        f"\n{name}:",
        jc.coverage_study(study_key, scores, labels, ALPHA, num_calibration=500, num_splits=5000),
    )
