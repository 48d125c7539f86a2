/* The reference works out what a request knows of each token from the history itself, so comparing
 * with it also checks the other back ends' notes and marks. */
#ifndef NT_REFERENCE_TALLY_H
#define NT_REFERENCE_TALLY_H

#include "core/row.h"

/* Fills in an entry for each token. */
void nt_reference_tally(const nt_row *row, nt_tally *tallies);

#endif
