"""Whether a chat model's replies still end by themselves."""

from openllm.data.batching.conversations import without_thinking
from openllm.evaluation.evaluators.interface import Evaluator
from openllm.evaluation.report import Measure
from openllm.evaluation.scores import Score, Scores
from openllm.inference.sampling import Sampling, replies_to
from openllm.messages import Message
from openllm.models.interface import LanguageModel

# Each has a short answer, so no reply should run on. Fewer could not tell a fall of 15 points from noise.
REQUESTS = (
    "What is the capital of France?",
    "Name three fruits.",
    "What is 12 plus 30?",
    "Say hello in Spanish.",
    "Which colour is a ripe banana?",
    "Write one sentence about the sea.",
    "What is the opposite of cold?",
    "Thank me for a gift, in one line.",
    "How many days does a week have?",
    "Give me one tip for sleeping well, briefly.",
    "Who wrote Hamlet?",
    "Is a whale a fish? Answer in one sentence.",
    "Suggest a name for a cat.",
    "Rewrite this politely: give me the salt.",
    "What does a thermometer measure?",
    "Good morning! How are you?",
    "What is the capital of Japan?",
    "What is 7 times 6?",
    "Name a large African animal.",
    "How do you say thank you in French?",
    "Which planet do we live on?",
    "What is the plural of mouse?",
    "How many legs does a spider have?",
    "What do bees make?",
    "Is ice hot or cold?",
    "Which month comes after March?",
    "Give one synonym for quick.",
    "Name a musical instrument with strings.",
    "What is half of 18?",
    "Who painted the Mona Lisa?",
    "Wish me luck, in a few words.",
    "What is the largest ocean?",
    "Which language is spoken in Brazil?",
    "What does a baker make?",
    "Finish the saying: better late than ...",
    "Is 9 an even number?",
    "Name one primary colour.",
    "How many hours are in a day?",
    "What is water made of?",
    "Say goodbye politely.",
    "Which animal says moo?",
    "What is the past tense of go?",
    "Name a vegetable that is orange.",
    "Where does the sun rise?",
    "Write one short sentence about rain.",
    "Which season follows winter?",
    "What do you call a baby dog?",
    "How many sides does a triangle have?",
    "Correct this: she go to school.",
    "Name a country in South America.",
    "What is a dictionary for? Be brief.",
    "Which is heavier, a brick or a feather?",
    "Apologise for being late, in one line.",
    "What is 100 minus 1?",
    "Name a sport that is played with a ball.",
    "What is the first letter of the alphabet?",
    "Can penguins fly?",
    "Suggest one thing to drink at breakfast.",
    "What currency does the United States use?",
    "Which organ pumps blood?",
    "Give me a word that rhymes with light.",
    "What is the tallest mountain on Earth?",
    "Thanks for your help!",
    "What do plants need to grow? Name one thing.",
)
LONGEST_REPLY = 96


class Endings(Evaluator):
    name, tolerance = "endings", 0.15
    has_fixed_items = True
    title, meaning = Message("Replies that end"), Message("Share of its replies that stop by themselves")

    def applies(self) -> bool:
        return self.materials.is_chat_model

    def scores(self, model: LanguageModel) -> Scores:
        prompts = [without_thinking(model.tokenizer, request) for request in REQUESTS]
        if (room := model.context - max(map(len, prompts))) <= 0:
            return {}
        replies = replies_to(model, prompts, Sampling(min(room, LONGEST_REPLY)), stops := model.stop_tokens())
        return {self.name: Score.of_each(reply[-1] in stops for reply in replies)}

    def sentence(self, measure: Measure) -> Message:
        return Message(
            "Of its replies to {count} plain requests, the share that ends by itself went {figures}.",
            count=measure.change.passages,
            figures=measure.change.figures(),
        )
