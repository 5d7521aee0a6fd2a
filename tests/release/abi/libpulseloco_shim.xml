<abi-corpus version='2.1' architecture='elf-amd-x86_64' soname='libpulseloco_shim.so'>
  <elf-function-symbols>
    <elf-symbol name='MPI_Allreduce' type='func-type' binding='global-binding' visibility='default-visibility' is-defined='yes'/>
    <elf-symbol name='MPI_Init' type='func-type' binding='global-binding' visibility='default-visibility' is-defined='yes'/>
    <elf-symbol name='MPI_Init_thread' type='func-type' binding='global-binding' visibility='default-visibility' is-defined='yes'/>
    <elf-symbol name='MPI_Pcontrol' type='func-type' binding='global-binding' visibility='default-visibility' is-defined='yes'/>
    <elf-symbol name='pulse_shim_bind' type='func-type' binding='global-binding' visibility='default-visibility' is-defined='yes'/>
    <elf-symbol name='pulse_shim_unbind' type='func-type' binding='global-binding' visibility='default-visibility' is-defined='yes'/>
  </elf-function-symbols>
  <abi-instr address-size='64' path='bindings.c' language='LANG_C11'>
    <type-decl name='float' size-in-bits='32' id='a6c45d85'/>
    <type-decl name='int' size-in-bits='32' id='95e97e5e'/>
    <typedef-decl name='size_t' type-id='f0981eeb' id='b59d7dce'/>
    <type-decl name='unsigned long int' size-in-bits='64' id='f0981eeb'/>
    <qualified-type-def type-id='a6c45d85' const='yes' id='73f3791e'/>
    <pointer-type-def type-id='73f3791e' size-in-bits='64' id='bc47ccdc'/>
    <pointer-type-def type-id='a6c45d85' size-in-bits='64' id='361f7a7d'/>
    <function-decl name='pulse_shim_bind' mangled-name='pulse_shim_bind' visibility='default' binding='global' size-in-bits='64' elf-symbol-id='pulse_shim_bind'>
      <parameter type-id='bc47ccdc' name='recvbuf'/>
      <parameter type-id='bc47ccdc' name='theta'/>
      <parameter type-id='361f7a7d' name='residual'/>
      <parameter type-id='b59d7dce' name='count'/>
      <return type-id='95e97e5e'/>
    </function-decl>
    <function-decl name='pulse_shim_unbind' mangled-name='pulse_shim_unbind' visibility='default' binding='global' size-in-bits='64' elf-symbol-id='pulse_shim_unbind'>
      <parameter type-id='bc47ccdc' name='recvbuf'/>
      <return type-id='95e97e5e'/>
    </function-decl>
  </abi-instr>
  <abi-instr address-size='64' path='interpose.c' language='LANG_C11'>
    <type-decl name='char' size-in-bits='8' id='a84c031d'/>
    <typedef-decl name='MPI_Comm' type-id='ede5c707' id='0013bf71'/>
    <typedef-decl name='MPI_Datatype' type-id='1e55ff76' id='baf3b255'/>
    <typedef-decl name='MPI_Op' type-id='ff141f2f' id='b0fce7d2'/>
    <pointer-type-def type-id='a84c031d' size-in-bits='64' id='26a90f95'/>
    <pointer-type-def type-id='26a90f95' size-in-bits='64' id='9b23c9ad'/>
    <pointer-type-def type-id='9b23c9ad' size-in-bits='64' id='c0563f85'/>
    <qualified-type-def type-id='95e97e5e' const='yes' id='2448a865'/>
    <pointer-type-def type-id='95e97e5e' size-in-bits='64' id='7292109c'/>
    <pointer-type-def type-id='7f6f351f' size-in-bits='64' id='ede5c707'/>
    <pointer-type-def type-id='d7114190' size-in-bits='64' id='1e55ff76'/>
    <pointer-type-def type-id='55531537' size-in-bits='64' id='ff141f2f'/>
    <pointer-type-def type-id='48b5725f' size-in-bits='64' id='eaa32e2f'/>
    <class-decl name='ompi_communicator_t' is-struct='yes' visibility='default' is-declaration-only='yes' id='7f6f351f'/>
    <class-decl name='ompi_datatype_t' is-struct='yes' visibility='default' is-declaration-only='yes' id='d7114190'/>
    <class-decl name='ompi_op_t' is-struct='yes' visibility='default' is-declaration-only='yes' id='55531537'/>
    <type-decl name='variadic parameter type' id='2c1145c5'/>
    <type-decl name='void' id='48b5725f'/>
    <function-decl name='MPI_Init' mangled-name='MPI_Init' visibility='default' binding='global' size-in-bits='64' elf-symbol-id='MPI_Init'>
      <parameter type-id='7292109c' name='argc'/>
      <parameter type-id='c0563f85' name='argv'/>
      <return type-id='95e97e5e'/>
    </function-decl>
    <function-decl name='MPI_Init_thread' mangled-name='MPI_Init_thread' visibility='default' binding='global' size-in-bits='64' elf-symbol-id='MPI_Init_thread'>
      <parameter type-id='7292109c' name='argc'/>
      <parameter type-id='c0563f85' name='argv'/>
      <parameter type-id='95e97e5e' name='required'/>
      <parameter type-id='7292109c' name='provided'/>
      <return type-id='95e97e5e'/>
    </function-decl>
    <function-decl name='MPI_Pcontrol' mangled-name='MPI_Pcontrol' visibility='default' binding='global' size-in-bits='64' elf-symbol-id='MPI_Pcontrol'>
      <parameter type-id='2448a865' name='level'/>
      <parameter is-variadic='yes'/>
      <return type-id='95e97e5e'/>
    </function-decl>
    <function-decl name='MPI_Allreduce' mangled-name='MPI_Allreduce' visibility='default' binding='global' size-in-bits='64' elf-symbol-id='MPI_Allreduce'>
      <parameter type-id='eaa32e2f' name='sendbuf'/>
      <parameter type-id='eaa32e2f' name='recvbuf'/>
      <parameter type-id='95e97e5e' name='count'/>
      <parameter type-id='baf3b255' name='datatype'/>
      <parameter type-id='b0fce7d2' name='op'/>
      <parameter type-id='0013bf71' name='comm'/>
      <return type-id='95e97e5e'/>
    </function-decl>
  </abi-instr>
</abi-corpus>
