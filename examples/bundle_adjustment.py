"""Bundle adjustment: fit cameras and landmarks to where the landmarks appear in the images.

The cameras drive along a street, and each landmark is seen by a few of them in a row. A rough
position for each camera, as from GPS, fixes the origin, the orientation and the scale.

Usage: python examples/bundle_adjustment.py [cameras]
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import optimistix as optx

import jaxjac

jax.config.update("jax_enable_x64", True)

LANDMARKS, VIEWS = 20, 5  # landmarks for each camera, and views of each landmark
PIXEL, GPS = 1e-3, 0.05  # standard deviations of the measurements


def project(scene, camera, landmark):
    """Image coordinates. A rotation is the vector part of a quaternion whose real part is one."""
    q, ray = scene["rotations"][camera], scene["landmarks"][landmark] - scene["positions"][camera]
    ray += 2 * jnp.cross(q, ray + jnp.cross(q, ray)) / (1 + (q * q).sum(1, keepdims=True))
    return ray[:, :2] / ray[:, 2:]


def residuals(scene, data):
    camera, landmark, pixels, gps = data
    return (project(scene, camera, landmark) - pixels) / PIXEL, (scene["positions"] - gps) / GPS


def survey(size, rng):
    """The true scene, and noisy measurements of it."""
    along = np.arange(size)
    first = np.arange(size - VIEWS + 1).repeat(LANDMARKS)  # the first camera to see each landmark
    offsets = rng.uniform([0, -2, 4], [VIEWS - 1, 2, 8], (first.size, 3))
    truth = {
        "positions": np.stack([along, np.sin(along), np.cos(along / 3)], 1),
        "rotations": 0.05 * rng.normal(size=(size, 3)),
        "landmarks": offsets + first[:, None] * [1, 0, 0],
    }
    camera = (first[:, None] + np.arange(VIEWS)).ravel()
    landmark = np.arange(first.size).repeat(VIEWS)
    pixels = rng.normal(jax.jit(project)(truth, camera, landmark), PIXEL)
    return truth, (camera, landmark, pixels, rng.normal(truth["positions"], GPS))


def main(size=500):
    rng = np.random.default_rng(0)
    truth, data = survey(size, rng)
    guess = jax.tree.map(lambda x: rng.normal(x, 0.05), truth)

    solver = optx.LevenbergMarquardt(rtol=1e-4, atol=1e-4)
    fit = jaxjac.least_squares(residuals, solver, guess, data)

    errors = np.concatenate([np.ravel(part) for part in jax.jit(residuals)(fit.value, data)])
    unknowns = sum(x.size for x in truth.values())
    print(f"{errors.size} residuals, {unknowns} unknowns, {fit.stats['num_steps']} steps")
    print(f"reduced chi-squared: {errors @ errors / (errors.size - unknowns):.2f} (1 is expected)")
    for name, scene in ("guess", guess), ("fit", fit.value):
        error = np.std(np.asarray(scene["landmarks"]) - truth["landmarks"])
        print(f"error in the landmarks, {name}: {error:.3f}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
