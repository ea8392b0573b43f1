"""Finds out whether one of the people who approved is among some reviewers, who may be logins or teams."""

from collections.abc import Collection, Sequence
from http import HTTPStatus
from urllib.parse import quote

from checks.bot.github.client import GitHubApi
from checks.bot.github.errors import ignore_statuses
from checks.bot.github.payloads import User


class Approvers:
    def __init__(self, api: GitHubApi, logins: Collection[str]) -> None:
        self._api = api
        self.logins = logins
        self._members_by_team: dict[str, set[str] | None] = {}

    def include_one_of(self, reviewers: Sequence[str]) -> bool:
        logins = {login.lower() for login in self.logins}
        if not logins.isdisjoint(reviewer.lower() for reviewer in reviewers):
            return True
        teams = [reviewer for reviewer in reviewers if "/" in reviewer]
        return bool(logins) and any(not logins.isdisjoint(self._members(team) or ()) for team in teams)

    def unreadable_teams(self, reviewers: Sequence[str]) -> list[str]:
        """Return those of `reviewers` that were looked up as teams in vain."""
        return [name for name in reviewers if name in self._members_by_team and self._members_by_team[name] is None]

    def _members(self, team: str) -> set[str] | None:
        if team not in self._members_by_team:
            self._members_by_team[team] = read_team_members(self._api, team)
        return self._members_by_team[team]


def read_team_members(api: GitHubApi, team: str) -> set[str] | None:
    """Return the logins in lower case, with those of child teams. Return None if the token cannot see the team."""
    organisation, _, slug = team.lower().partition("/")
    with ignore_statuses(HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND):
        path = f"/orgs/{quote(organisation, safe='')}/teams/{quote(slug, safe='')}/members"
        return {member.login.lower() for member in api.paginate(User, path)}
    return None
