"""Tune a neural network on scikit-learn's handwritten digits, stopping poor trials early with ASHA."""

from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier

from tunefork import tune
from tunefork.tune.schedulers import ASHAScheduler

images, labels = load_digits(return_X_y=True)
data = train_test_split(images / 16, labels, test_size=0.25, random_state=0, stratify=labels)


def train(config, data):
    train_images, val_images, train_labels, val_labels = data
    network = MLPClassifier(
        hidden_layer_sizes=[config["width"]] * config["layers"],
        learning_rate_init=config["lr"],
        alpha=config["decay"],
        batch_size=64,
    )
    while True:
        network.partial_fit(train_images, train_labels, classes=range(10))
        tune.report({"accuracy": network.score(val_images, val_labels)})


results = tune.Tuner(
    tune.with_parameters(train, data=data),
    param_space={
        "lr": tune.loguniform(1e-4, 1e-1),
        "decay": tune.loguniform(1e-6, 1e-1),
        "width": tune.choice([32, 64, 128, 256]),
        "layers": tune.randint(1, 4),
    },
    tune_config=tune.TuneConfig(
        metric="accuracy",
        mode="max",
        scheduler=ASHAScheduler(max_t=27, reduction_factor=3),
        num_samples=60,
        seed=0,
    ),
).fit()

best = results.get_best_result()
print(f"\nBest config: {best.config}")
print(f"Validation accuracy: {best.metrics['accuracy']:.1%}")
