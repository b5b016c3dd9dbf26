"""Trains a small JAX model. Stop it however you like; run it again, and it goes on exactly.

python examples/train_jax.py runs/jax
"""

import argparse
import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax

import ckptstore


def batch_loss(params: Any, key: jax.Array) -> jax.Array:
    data_key, dropout_key = jax.random.split(key)
    inputs = jax.random.normal(data_key, (32, 16))
    targets = jnp.sin(inputs.sum(axis=1, keepdims=True) / 4)
    hidden = jax.nn.relu(inputs @ params["hidden"])
    hidden *= jax.random.bernoulli(dropout_key, 0.9, hidden.shape) / 0.9
    return jnp.mean((hidden @ params["output"] - targets) ** 2)


def train(directory: str, steps: int) -> None:
    optimizer = optax.adamw(optax.cosine_decay_schedule(0.01, steps))
    init_key, key = jax.random.split(jax.random.key(0))
    params = {"hidden": jax.random.normal(init_key, (16, 64)) / 4, "output": jnp.zeros((64, 1))}
    state = {"params": params, "optimizer": optimizer.init(params), "key": key}

    @functools.partial(jax.jit, donate_argnums=0)  # safe straight after save_async
    def train_step(state: Any) -> Any:
        key, step_key = jax.random.split(state["key"])
        loss, gradients = jax.value_and_grad(batch_loss)(state["params"], step_key)
        updates, moments = optimizer.update(gradients, state["optimizer"], state["params"])
        params = optax.apply_updates(state["params"], updates)
        return {"params": params, "optimizer": moments, "key": key}, loss

    with ckptstore.Preemption() as preemption, ckptstore.Store(directory, keep_last=3) as store:
        resumed = store.restore(state)  # JAX arrays are immutable, so take the new ones from it
        state, done = (resumed.state, resumed.step) if resumed else (state, 0)
        print(f"starting after step {done}", flush=True)

        for step in range(done + 1, steps + 1):
            state, loss = train_step(state)

            stopping = preemption.requested  # read once: SIGTERM may come at any moment
            if step % 50 == 0 or step == steps or stopping:
                store.save_async(step, state, metrics={"loss": loss})
                print(f"step {step}: loss {loss:.4f}", flush=True)
            if stopping:
                print(f"preempted after step {step}", flush=True)
                break  # leaving the `with` block waits for the save


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Train a small JAX model, resumably.")
    parser.add_argument("directory", help="where the checkpoints go")
    parser.add_argument("--steps", type=int, default=2000)
    arguments = parser.parse_args()
    train(arguments.directory, arguments.steps)
