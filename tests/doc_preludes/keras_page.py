import keras
import numpy as np

x, y = np.random.rand(20, 4), np.random.rand(20, 1)
model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
model.compile(optimizer="adam", loss="mse")
