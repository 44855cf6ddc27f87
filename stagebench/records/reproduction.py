"""The result of retraining a stored study."""

from pydantic import Field

from stagebench.records.base import Record


class Reproduction(Record):
    """A comparison of a study's stored scores with the scores from retraining it."""

    study_id: str
    matches: bool = Field(description="whether every training reproduced its stored scores")
    trainings: int
    differing: int
    largest_gap: float = Field(description="the largest relative difference")
    same_verdict: bool
    stored: str = Field(description="the stored outcome of the last look")
    now: str
    versions: dict[str, tuple[str, str]] = Field(description="(stored, current), if different")

    def __str__(self) -> str:
        lines = [f"Study {self.study_id}", f"stored: {self.stored}", f"now:    {self.now}"]
        if self.matches:
            return "\n".join([*lines, f"The numbers match, in all {self.trainings} trainings."])
        verdict_phrase = "the same" if self.same_verdict else "another"
        lines.append(
            f"The numbers do not match: {self.differing} of {self.trainings} trainings differ, "
            f"by up to {100 * self.largest_gap:.2g}%. The verdict is {verdict_phrase}."
        )
        lines += [
            f"{package_name} was {stored_version}, and is {current_version}."
            for package_name, (stored_version, current_version) in self.versions.items()
        ]
        return "\n".join(
            [*lines, "Another processor rounds differently, which training can amplify."]
        )
