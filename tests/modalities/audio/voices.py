"""Synthetic vowels: a buzz through two resonances, which differ by class and overlap a little."""

import numpy as np
import soundfile

RATE = 8000
FORMANTS = (300, 2200), (450, 1800), (700, 1200), (500, 900), (320, 800), (650, 1650)


def vowel(label, random, rate=RATE, seconds=None):
    times = np.arange(round(rate * (seconds or random.uniform(0.14, 0.25)))) / rate
    pitch, (first, second) = random.uniform(90, 200), FORMANTS[label] * random.lognormal(0, 0.05, 2)
    tones = np.arange(pitch, 3400, pitch)[:, None]
    levels = 1 / (1 + ((tones - first) / 90) ** 2) + 0.6 / (1 + ((tones - second) / 130) ** 2)
    clip = (levels * np.sin(2 * np.pi * tones * times + random.uniform(0, 7, tones.shape))).sum(0)
    clip = (clip + 0.03 * random.normal(size=len(times))) * np.sin(np.pi * (0.05 + 0.9 * times / times[-1]))
    return (clip / np.abs(clip).max() * random.uniform(0.1, 0.7)).astype(np.float32)


def vowels(count, seed=0, **options):
    random, labels = np.random.default_rng(seed), [number % len(FORMANTS) for number in range(count)]
    return [vowel(label, random, **options) for label in labels], labels


def write(path, clip, rate=RATE, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, clip, rate, **options)
    return path
