// Compiled once for each instruction set. The table is the only symbol with external linkage.
#include "probes.h"
#include "spectrum.h"
#include "transform.h"
#include "update.h"

namespace lrsfn {

const Kernels LRSFN_TABLE = {fill_probes, row_peaks, gram, transform, project,
                             update,      whiten,    eigh, spectrum};

}  // namespace lrsfn
