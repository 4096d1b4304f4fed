import django.db.models.deletion
from django.db import migrations, models


class Migration(migrations.Migration):

    initial = True

    dependencies = [
        ('accounts', '0001_initial'),
    ]

    operations = [
        migrations.CreateModel(
            name='Pending',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('model_calls', models.BigIntegerField(default=0)),
                ('input_tokens', models.BigIntegerField(default=0)),
                ('cache_read_tokens', models.BigIntegerField(default=0)),
                ('cache_write_tokens', models.BigIntegerField(default=0)),
                ('output_tokens', models.BigIntegerField(default=0)),
                ('tool_calls', models.BigIntegerField(default=0)),
                ('tool_failures', models.BigIntegerField(default=0)),
                ('unpriced_calls', models.BigIntegerField(default=0)),
                ('estimated_calls', models.BigIntegerField(default=0)),
                ('unenforced_calls', models.BigIntegerField(default=0)),
                ('cost_nanos', models.BigIntegerField(default=0)),
                ('cache_saved_nanos', models.BigIntegerField(default=0)),
                ('definition_nanos', models.BigIntegerField(default=0)),
                ('dimension', models.TextField(choices=[('model', 'Model'), ('tool', 'Tool'), ('user', 'User'), ('run', 'Run')])),
                ('start_us', models.BigIntegerField()),
                ('agent', models.TextField()),
                ('name', models.TextField()),
                ('runs', models.BigIntegerField()),
                ('histogram', models.TextField(blank=True)),
                ('project', models.ForeignKey(db_constraint=False, db_index=False, on_delete=django.db.models.deletion.DO_NOTHING, to='accounts.project')),
            ],
            options={
                'indexes': [models.Index(models.F('project'), models.F('id'), name='pending_in_order')],
            },
        ),
        migrations.CreateModel(
            name='Rollup',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('model_calls', models.BigIntegerField(default=0)),
                ('input_tokens', models.BigIntegerField(default=0)),
                ('cache_read_tokens', models.BigIntegerField(default=0)),
                ('cache_write_tokens', models.BigIntegerField(default=0)),
                ('output_tokens', models.BigIntegerField(default=0)),
                ('tool_calls', models.BigIntegerField(default=0)),
                ('tool_failures', models.BigIntegerField(default=0)),
                ('unpriced_calls', models.BigIntegerField(default=0)),
                ('estimated_calls', models.BigIntegerField(default=0)),
                ('unenforced_calls', models.BigIntegerField(default=0)),
                ('cost_nanos', models.BigIntegerField(default=0)),
                ('cache_saved_nanos', models.BigIntegerField(default=0)),
                ('definition_nanos', models.BigIntegerField(default=0)),
                ('dimension', models.TextField(choices=[('model', 'Model'), ('tool', 'Tool'), ('user', 'User'), ('run', 'Run')])),
                ('start_us', models.BigIntegerField()),
                ('agent', models.TextField()),
                ('name', models.TextField()),
                ('runs', models.BigIntegerField()),
                ('histogram', models.TextField(blank=True)),
                ('grain', models.SmallIntegerField(choices=[(1, 'Slot'), (2, 'Day'), (3, 'Month')])),
                ('project', models.ForeignKey(db_constraint=False, db_index=False, on_delete=django.db.models.deletion.DO_NOTHING, to='accounts.project')),
            ],
            options={
                'indexes': [models.Index(models.F('project'), models.F('grain'), models.F('dimension'), models.F('start_us'), models.F('agent'), models.F('name'), name='rollup_by_key')],
            },
        ),
    ]
