"""JUnit XML, with a test case for each finding."""

import io
from collections.abc import Sequence

from junitparser import Error, Failure, JUnitXml, Skipped, TestCase, TestSuite

from allreduce_bench.results.findings import Finding

SIGNATURE = '<testsuites name="allreduce-bench"'


def render(command: str, findings: Sequence[Finding]) -> str:
    suite = TestSuite(command)
    suite.add_testcases([_test_case(command, finding) for finding in findings])
    report = JUnitXml("allreduce-bench")
    report.add_testsuite(suite)
    report.update_statistics()  # type: ignore[no-untyped-call]
    content = io.BytesIO()
    report.write(content, pretty=True)
    return content.getvalue().decode()


def _test_case(command: str, finding: Finding) -> TestCase:
    name = finding.subject or " ".join(finding.hosts) or finding.check
    case = TestCase(name, f"{command}.{finding.check}")
    if finding.status == "fail":
        case.result = [Failure(str(finding))]
    elif finding.status == "unknown":
        case.result = [(Skipped if finding.tolerated else Error)(str(finding))]
    else:
        case.system_out = f"{finding.status}: {finding}"
    return case
