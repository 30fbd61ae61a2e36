"""Short inputs with questions and their right answers, for `decisions.py`. They are model-labelled."""


def _predicate(instructions):
    return {"type": "predicate", "instructions": instructions}


def _choice(instructions, *values):
    return {"type": "choice", "instructions": instructions, "choices": [{"value": each} for each in values]}


def _score(instructions, *labels):
    return {"type": "score", "instructions": instructions, "levels": [{"label": each} for each in labels]}


_ANIMALS = "ant bat bee camel cat cow crab deer dog duck eagle elephant fox frog giraffe goat horse kangaroo"
_ANIMALS += " lion monkey mouse octopus owl penguin pig rabbit shark sheep snake spider whale zebra"

# Each question has its inputs, and for each a truth value, a choice's value or a level's position.
CASES = [
    (
        _predicate("The customer asks for money back."),
        {
            "The kettle leaks. Please refund my order.": True,
            "I was charged twice, and I want the second payment returned.": True,
            "Cancel the booking and reimburse me.": True,
            "What time does the shop open on Sunday?": False,
            "Thanks, the parcel came today and everything fits.": False,
            "How do I change my password?": False,
        },
    ),
    (
        _predicate("Is the text about food or cooking?"),
        {
            "Fry the onions in butter, then add the rice.": True,
            "This bakery has the best rye bread in town.": True,
            "Let the soup simmer for an hour.": True,
            "The train to Leeds leaves from platform four.": False,
            "The central bank raised its rate again.": False,
            "She won the final in three sets.": False,
        },
    ),
    (
        _predicate("Is the text written in German?"),
        {
            "Der Zug kommt heute leider zehn Minuten später.": True,
            "Wir haben gestern einen langen Spaziergang gemacht.": True,
            "The museum is closed on Mondays.": False,
            "Nous avons mangé au bord de la mer.": False,
        },
    ),
    (
        _choice("Which team should handle this?", "billing", "shipping", "technical support", "recruiting"),
        {
            "My invoice shows the wrong amount.": "billing",
            "Why was my card charged twice?": "billing",
            "My parcel has not arrived after two weeks.": "shipping",
            "Can you deliver to another address?": "shipping",
            "The app crashes when I open the settings.": "technical support",
            "I get error 502 when I log in.": "technical support",
            "I would like to apply for the job of designer.": "recruiting",
            "Is the internship still open? My CV is attached.": "recruiting",
        },
    ),
    (
        _choice("What is the topic?", "sport", "politics", "science", "music", "weather"),
        {
            "The striker scored twice in the second half.": "sport",
            "Parliament votes on the new coalition tomorrow.": "politics",
            "The telescope found water in the planet's atmosphere.": "science",
            "The band's new album has ten songs and a string quartet.": "music",
            "Expect heavy rain and strong wind tonight.": "weather",
            "The senator announced that she will run for president.": "politics",
        },
    ),
    (
        _choice("Which animal is described?", *_ANIMALS.split()),
        {
            "It has a trunk and tusks.": "elephant",
            "It has black and white stripes and looks like a horse.": "zebra",
            "It makes honey.": "bee",
            "It hops across Australia with its young in a pouch.": "kangaroo",
            "It spins a web.": "spider",
            "It barks and wags its tail.": "dog",
        },
    ),
    (
        _score("How satisfied is the customer?", "unhappy", "neutral", "happy"),
        {
            "Terrible. It broke on the first day, and nobody answers.": 0,
            "A waste of money. Never again.": 0,
            "It is all right, nothing special.": 1,
            "It came on Tuesday, in a box.": 1,
            "Wonderful! The best purchase of my year.": 2,
            "I love it, and have told all my friends.": 2,
        },
    ),
    (
        _score("How urgent is this?", "not urgent", "somewhat urgent", "an emergency"),
        {
            "Whenever you have time, there is a typo on the about page.": 0,
            "No hurry, but a dark theme would be nice one day.": 0,
            "Please send the report by the end of this week.": 1,
            "The server room is on fire!": 2,
            "All payments are failing right now, and we lose money every minute.": 2,
        },
    ),
]
