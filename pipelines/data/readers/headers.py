"""Tells from a column's name whether it may identify people."""

import enum
import functools
import re
import unicodedata

_PERSON = (
    "patient|patienten|paciente|paziente|pacient|subject|subj|usubj|participant|proband|person|"
    "persona|individual|respondent|volunteer|donor|user|customer|member|student|pupil|employee|"
    "writer|speaker"
)
_ANYONE = f"{_PERSON}|pat|pt|resident|child|mother|beneficiary"  # alone, pt may be a measurement
_NUMBER = "id|no|nr|num|number|nummer|numero|code|key|ref|identifier|uuid|guid|hash|pseudonym"
_NAME = "name|fullname|nom|nombre|nome|naam"
_FIRST_NAME = "(first|given|fore|f|vor)name|prenom"
_LAST_NAME = "(last|family|sur|l|nach)name|apellidos?|cognome"
_CONTACT = "e?mail(address)?|(tele|cell|mobile|home)?phone|telefono?|tel|mobile|contact"
_REGISTER = "mrn|ssn|personnummer|uhid|pid|ptid|nationalid|username"
_REGISTER_WORDS = (
    "nhs|socialsecurity|medicalrecord|healthrecord|chart|passport|insurance|medicare|cpr|bsn|ahv"
)
_STAFF = "doctor|dr|physician|clinician|surgeon|nurse|provider|therapist|teacher|kin|guardian"
_THINGS = (
    "facility|institution|practice|organi[sz]ation|"
    "hospital|clinic|site|cent(er|re)|ward|unit|department|dept|school|building|room|bed|store|"
    "branch|company|city|town|county|district|state|region|country|nationality|zip|postal|"
    "postcode|zipcode|location|station|neighbou?rhood|language|product|item|sku|brand|make|model|"
    "device|sensor|batch|drug|medication|diagnosis|dx|icd|atc|cpt|loinc|snomed|drg|disease|"
    "procedure|treatment|test|gene|species|breed|occupation|job|category|class|type|kind|status|"
    "group|source|date|time|timestamp|year|month|week|day|price|cost|amount|income|salary|count"
)


class Header(enum.Enum):
    """What a column's name says that it holds."""

    PERSON_ID = enum.auto()  # patient_id, MRN
    PERSON = enum.auto()  # patient or name, which may also head a flag or a category
    CONTACT = enum.auto()  # e-mail, phone
    FIRST_NAME = enum.auto()
    LAST_NAME = enum.auto()
    RECORD = enum.auto()  # record_no, which may number people or rows
    STAFF = enum.auto()  # doctor: a person, but not the row's
    ID = enum.auto()  # id, visit_id, household, address
    THING = enum.auto()  # ward_id, city, diagnosis_code
    OTHER = enum.auto()


# The first that matches decides. Those that start with ^ are matched without the spaces.
_PATTERNS = [
    (rf"^(id|nr|numero)(de|du)?({_ANYONE})$", Header.PERSON_ID),
    (rf"^(study|unique)?({_ANYONE})(record)?({_NUMBER})\d*$", Header.PERSON_ID),
    (
        rf"^({_ANYONE})?(({_REGISTER})({_NUMBER})?|({_REGISTER_WORDS})({_NUMBER}))$",
        Header.PERSON_ID,
    ),
    (rf"\b({_PERSON}) ({_NUMBER})$", Header.PERSON_ID),
    (rf"^({_PERSON}|(({_ANYONE})s?)?({_NAME})|nameof({_ANYONE}))$", Header.PERSON),
    (rf"^({_ANYONE})?({_CONTACT})({_NUMBER})?\d*$", Header.CONTACT),
    (rf"^({_ANYONE})?({_FIRST_NAME})$", Header.FIRST_NAME),
    (rf"^({_ANYONE})?({_LAST_NAME})$", Header.LAST_NAME),
    (rf"^(record|rec|case|study)({_NUMBER})$", Header.RECORD),
    (rf"(\b({_STAFF})( ?({_NUMBER}|{_NAME}|{_CONTACT}))?| by)$", Header.STAFF),
    (r"^hospital(no|number)$", Header.OTHER),  # in Britain it is a patient's, so the cells decide
    (rf"\b({_THINGS})(id|code|name)?\b", Header.THING),
    (r"\b(id|uid|uuid|guid|identifier|iban|address|street|household|initials)$", Header.ID),
]


@functools.lru_cache(2**15)
def header_of(column: str) -> Header:
    """Reads a name in any of its spellings, such as `PatientID`, `patient-id` or `Patient #`."""
    plain = unicodedata.normalize("NFKD", column).encode("ascii", "ignore").decode()
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", plain).replace("#", " no").lower()
    words = re.findall(r"[a-z]+|\d+", spaced)
    for pattern, header in _PATTERNS:
        if re.search(pattern, ("" if pattern.startswith("^") else " ").join(words)):
            return header
    return Header.OTHER


def may_name_people(column: str) -> bool:
    return header_of(column) not in (Header.THING, Header.OTHER)
