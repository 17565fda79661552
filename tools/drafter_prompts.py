"""Writes the prompts of the SmolLM2 drafter in docs/training.md, as JSONL on standard output.

    python tools/drafter_prompts.py training 1258
    python tools/drafter_prompts.py topics 40    # topics that training never has
    python tools/drafter_prompts.py tasks 40     # those topics, in tasks that it never has either

The topics and tasks are model-written.
"""

import json
import random
import sys

SUBJECTS = """
photosynthesis, gravity, climate change, the water cycle, electricity, black holes, evolution,
volcanoes, earthquakes, vaccines, the immune system, genetics, the solar system, ocean currents,
magnetism, renewable energy, nuclear power, recycling, air pollution, deforestation, coral reefs,
inflation, the stock market, international trade, taxation, democracy, human rights, free speech,
the Roman Empire, the French Revolution, ancient Egypt, the Cold War, the Renaissance, the Vikings,
the printing press, the Industrial Revolution, the Silk Road, jazz, classical music, modern art,
poetry, philosophy, Greek mythology, architecture, machine learning, cloud computing, encryption,
the internet, databases, operating systems, robotics, social media, electric cars, space travel,
public transport, remote work, online education, mental health, nutrition, sleep, meditation,
antibiotics, human memory, probability, algebra, geometry, statistics, agriculture, tourism,
advertising, journalism, urban planning, rainforests, deserts, bird migration, honey bees, whales,
dinosaurs, the Olympic Games, football, chess, video games, cinema, libraries, insurance, banking,
weather forecasting, glaciers, bacteria, chemistry, language learning, teamwork, leadership,
friendship, volunteering, data privacy, open source software, wind turbines, the human heart
"""
ACTIVITIES = """
bake bread, learn the guitar, save money, prepare for a job interview, run a marathon, grow
tomatoes, train a puppy, write a resume, plan a wedding, make pancakes, reduce stress, sleep better,
learn Spanish, start a small business, buy a used car, paint a room, fix a flat tire, brew coffee,
study for an exam, give a speech, take better photos, pack for a trip, make new friends, cook rice,
clean a kitchen, build a website, write a novel, lose weight, manage my time, choose a laptop,
organize a closet, host a dinner party, go camping, learn to swim, ask for a raise, move to a new
city, care for a cat, make a budget, start a podcast, keep a journal, make vegetable soup, plant a
tree, back up my files, run a meeting, read more books, knit a scarf, pay off debt, draw a portrait
"""
PLACES = """
Paris, Tokyo, Rome, New York, Brazil, Canada, India, Kenya, Australia, Iceland, Mexico, London,
Spain, Thailand, Greece, China, Peru, Norway, Morocco, Berlin, California, Scotland, Vietnam, Turkey
"""
FUNCTIONS = """
reverses a string, sums a list of numbers, checks if a number is prime, computes a factorial, finds
the largest item in a list, counts the vowels in a string, sorts a list, removes duplicates from a
list, checks for a palindrome, merges two dictionaries, computes Fibonacci numbers, reads a file,
flattens a nested list, converts Celsius to Fahrenheit, counts the words in a sentence, does a
binary search, finds the average of a list, keeps the even numbers of a list, capitalizes each word,
finds the greatest common divisor, transposes a matrix, computes the area of a circle
"""
CHARACTERS = """
a lonely robot, a brave mouse, an old sailor, a young wizard, a lost dog, a curious child, a dragon,
a detective, an astronaut, a baker, a clever fox, a painter, a princess, a farmer, a ghost, a pirate
"""

# For each list: the tasks of training, and the tasks that are held out.
TASKS = {
    SUBJECTS: (
        [
            "Explain {} in simple terms.",
            "Why should people care about {}?",
            "Write a short paragraph about {}.",
            "Give me three facts about {}.",
            "What are the main ideas behind {}?",
            "Tell me about the history of {}.",
            "What is the impact of {} on everyday life?",
            "Write an email inviting a colleague to a talk on {}.",
            "What are common misconceptions about {}?",
        ],
        ["Write a quiz question on {}, with its answer.", "Compose a poem on {}."],
    ),
    ACTIVITIES: (
        [
            "How do I {}?",
            "Give me some tips to {}.",
            "I want to {}. Where should I start?",
            "What mistakes should I avoid when I {}?",
            "List the steps to {}.",
            "Is it hard to {}?",
        ],
        ["Convince my brother to {}.", "How long does it take to {}, and what does it cost?"],
    ),
    PLACES: (
        [
            "What should I see in {}?",
            "Describe the food of {}.",
            "Plan a weekend in {}.",
            "What is {} known for?",
            "When is the best time to visit {}?",
        ],
        ["Write a postcard from {}."],
    ),
    FUNCTIONS: (
        [
            "Write a Python function that {}.",
            "Show me Python code that {}.",
            "How would you write a program that {}?",
            "Write a JavaScript function that {}.",
        ],
        ["Write unit tests for a function that {}."],
    ),
    CHARACTERS: (
        [
            "Write a short story about {}.",
            "Describe a day in the life of {}.",
            "Tell me a bedtime story about {}.",
        ],
        ["Write an interview with {}."],
    ),
}
HOLD_OUT_EVERY = 8


def prompts(split: str) -> list[str]:
    found = []
    for words, (trained, held_out) in TASKS.items():
        for index, topic in enumerate(" ".join(words.split()).split(", ")):
            if (index % HOLD_OUT_EVERY == 3) == (split != "training"):
                found += [
                    task.format(topic) for task in (held_out if split == "tasks" else trained)
                ]
    random.Random(0).shuffle(found)
    return found


if __name__ == "__main__":
    if len(sys.argv) != 3 or sys.argv[1] not in ("training", "topics", "tasks"):
        sys.exit(__doc__)
    for prompt in prompts(sys.argv[1])[: int(sys.argv[2])]:
        print(json.dumps({"messages": [{"role": "user", "content": prompt}]}))
