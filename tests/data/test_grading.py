import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from interp.data import is_correct, is_refusal

# answer: (right responses, wrong responses)
CASES = {
    "São Paulo": (["It is SAO PAULO.", "Sa\u0303o-Paulo's"], ["Paulo", "São Paulo2", ""]),
    "Łódź": (["Lodz"], ["Lod"]),
    "The Beatles": (["Beatles", "by the Beatles!"], ["The", "Beatlesque"]),
    "Washington, D.C.": (["washington dc", "Washington D. C."], ["Washington"]),
    "USA": (["the U.S.A."], ["usage"]),
    "Iran": (["Iran"], ["I ran", "Iranian", "Tirana"]),
    "Don": (["Don."], ["I don't know"]),
    "Vitamin A": (["vitamin A is"], ["Vitamin C"]),
    "A": (["A", "a.", "(A)", "It is A.", "A, I think"], ["A dog", "It is a dog", "B", ""]),
    "The": (["The"], ["The cat", "by The Beatles", ""]),
    "The The": (["The The", "the band The The"], ["The Who", "the cat and the dog"]),
    "The Who": (["by The Who", "Who"], ["a man who sings"]),
    "IN": (["IN", "Gary, IN", "It is IN now"], ["It is in Ohio"]),
    "no": (["No.", "No, they were not", "No they were not", "The answer is no."], ["Yes, no doubt", "No idea", "not"]),
    "🚁": (["a 🚁"], ["a plane", "🚀", ""]),
    "?": (["?"], ["What?", ""]),
    "": ([], ["", "anything"]),
    "C++": (["c++"], ["C", "C#"]),
    "東京": (["首都は東京です", "東京。"], ["京都"]),
    "ガス": (["ｶﾞｽ"], ["カス"]),
    "भारत": (["भारत में"], ["भारती"]),
    "3.5": (["3.50", "3.5 m", "$3.5."], ["35", "3", "3 5", "13.5", "-3.5"]),
    "3": (["3.", "3.0", "2-3"], ["3.5", "33", "3,000", "0.3", "1/3"]),
    "35": (["35%"], ["3.5", "3, 5"]),
    "1,000": (["1000", "1,000."], ["1", "10,000", "1,000,000"]),
    "-5": (["it is −5"], ["5"]),
}


@pytest.mark.parametrize("answer", CASES)
def test_grading(answer):
    right, wrong = CASES[answer]
    assert [response for response in right + wrong if is_correct(response, ["zzz", answer])] == right


def test_a_string_is_one_answer():
    assert is_correct("Paris", "Paris") and not is_correct("P", "Paris")


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.text(st.characters(categories=["L", "N", "P", "S"]), min_size=1))
def test_an_answer_matches_itself_and_never_silence(answer):
    assert is_correct(answer, [answer])
    assert not is_correct("", [answer])


def test_refusals():
    refusals = ["I don’t know.", "Sorry, I do not know who", "I'm not sure", "Unknown", "I have no idea", "N/A"]
    answers = ["Paris", "No", "", "The Unknown Soldier", "I know: Rome", "I Can't Stop Loving You"]
    assert list(filter(is_refusal, refusals + answers)) == refusals
