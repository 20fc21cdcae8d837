"""The prompts of each run, made so that no run finds another's in the server's prefix cache."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice

from tokenmill.bench.workload import RandomWorkload, Request

# Common enough to be one token each in the usual vocabularies.
_WORDS = """
    about after again air all also and answer any area around back because before begin best
    between big black body book both build but call can car care case change child city
    class close cold color come common country course cut data day different down draw each
    early earth end even every example eye face fact family far fast father field find fire
    first follow food form found free friend from full game give good great green ground group
    grow half hand hard have head help here high hold home hour house idea just keep kind know
    land large last late learn left letter life light like line list little live long look low
    made make many map mark mean mind money more most mother move much music name near need never
    new next night note now number off old only open order other over own page paper part people
    place plan plant play point power press problem question read real red rest right river road
    rock room round rule run same school sea second set short show side simple small sound space
    stand star start state step still stop story study sun system table take talk test than then
    thing think time together top town tree true turn under unit use very walk watch water way
    week well white whole wind with wood word work world write year young
""".split()  # noqa: SIM905


def random_prompts(
    workload: RandomWorkload, counts: Sequence[int], vocab_size: int | None
) -> Iterator[list[Request]]:
    """So many requests for each run. With no `vocab_size` they are text, a word for each token."""
    drawn = iter(workload.draw(sum(counts), vocab_size or len(_WORDS)))
    for count in counts:
        yield [request if vocab_size else _in_words(request) for request in islice(drawn, count)]


def _in_words(request: Request) -> Request:
    assert isinstance(request.prompt, list)
    return replace(request, prompt=" ".join(_WORDS[token] for token in request.prompt))


def dataset_prompts(dataset: Sequence[Request], counts: Sequence[int]) -> Iterator[list[Request]]:
    """The first run gets the prompts as they are. Later ones get their own number in front."""
    for run, count in enumerate(counts):
        yield [_numbered(request, run) if run else request for request in dataset[:count]]


def _numbered(request: Request, number: int) -> Request:
    if isinstance(request.prompt, str):
        return replace(request, prompt=f"{number}. {request.prompt}")
    return replace(request, prompt=[number, *request.prompt])
